{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "prefixgate.fromSecret" -}}
{{- $source := dict "secretKeyRef" (dict "name" (index . 1) "key" (index . 2)) }}
{{- dict "name" (first .) "valueFrom" $source | toJson }}
{{- end }}

{{/* For gateways and workers: the root is read-only, and the image may not know our user id. */}}
{{- define "prefixgate.cacheEnv" -}}
- {name: HOME, value: /cache}
- {name: HF_HOME, value: /cache/huggingface}
- {name: USER, value: prefixgate}
{{- with .Values.huggingFaceSecret }}
- {{ include "prefixgate.fromSecret" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end }}

{{/* Takes (list STARTUP_SECONDS READINESS_PATH PORT). A restart loses the cache, so it comes late. */}}
{{- define "prefixgate.probes" -}}
startupProbe:
  httpGet: {path: /health, port: {{ last . }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 (first .)) 2 }}
readinessProbe:
  httpGet: {path: {{ index . 1 }}, port: {{ last . }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /health, port: {{ last . }}}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}
