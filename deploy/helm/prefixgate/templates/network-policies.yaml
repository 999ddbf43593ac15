{{- if .Values.networkPolicy.enabled }}
{{- $clients := concat .Values.networkPolicy.workerClients (ternary .Values.networkPolicy.proxies (list) .Values.picker.enabled) }}
{{- $guarded := .Values.redis.urlSecret | empty | ternary (list "redis") (list) }}
{{- range $name, $pool := include "prefixgate.pools" . | fromJson }}
  {{- if not $pool.service }}{{ $guarded = append $guarded (print "pool-" $name) }}{{ end }}
{{- end }}

{{- range $guarded }}
{{- $part := dict "root" $ "component" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "prefixgate.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port: vLLM and SGLang have several a rank, and their transports pick free ones.
    - from:
        - podSelector: {{- include "prefixgate.allGateways" $ | nindent 12 }}
        {{- if ne . "redis" }}
        # Workers pull KV cache from each other.
        - podSelector:
            matchLabels: {{ omit (include "prefixgate.selector" $part | fromYaml) "app.kubernetes.io/component" | toJson }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: {{ without $guarded "redis" | toJson }}}
        {{- end }}
    {{- if and (ne . "redis") $clients }}
    - from: {{ toJson $clients }}
      ports: [{port: http}]
    {{- end }}
{{- end }}

{{- if .Values.picker.enabled }}
{{- $part := dict "root" . "component" "picker" }}
---
# Its answers carry the workers' key, so only the proxy may ask.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "prefixgate.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.proxies }}
      ports: [{port: ext-proc}]
    - ports: [{port: grpc-health}, {port: admin}]
{{- end }}
{{- end }}
