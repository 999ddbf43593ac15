{{- $part := dict "root" . "component" "gateway" }}
{{- $service := include "prefixgate.partName" $part }}
{{- $port := int .Values.gateway.service.port }}
{{- /* Neither exposes /admin or /metrics. */}}
{{- $paths := list "/v1" "/v2" "/tokenize" "/detokenize" "/rerank" "/score" "/classify" "/pooling" }}

{{- with .Values.httpRoute }}{{ if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      timeouts: {request: 0s}  # A stream may last as long as it likes.
      backendRefs:
        {{- if $.Values.picker.enabled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "prefixgate.inferencePool" $ }}}
        {{- else }}
        - {name: {{ $service }}, port: {{ $port }}}
        {{- end }}
{{- end }}{{ end }}

{{- with .Values.ingress }}{{ if .enabled }}
{{- $forStreams := dict }}
{{- range $name, $value := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-body-size" "0" "proxy-read-timeout" "1800" "proxy-send-timeout" "1800" }}
  {{- $_ := set $forStreams (print "nginx.ingress.kubernetes.io/" $name) $value }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
  annotations: {{ mergeOverwrite $forStreams .annotations | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $paths }}
          - {path: {{ . }}, pathType: Prefix, backend: {service: {name: {{ $service }}, port: {number: {{ $port }}}}}}
          {{- end }}
{{- end }}{{ end }}
