{{- if .Values.networkPolicy.enabled }}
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
    # On every port: prefixgate's worker picks free ones for cache events, and vLLM has two a rank.
    - from:
        - podSelector: {{- include "prefixgate.allGateways" $ | nindent 12 }}
        {{- if ne . "redis" }}
        # Workers pull KV cache from each other.
        - podSelector:
            matchLabels: {{ omit (include "prefixgate.selector" $part | fromYaml) "app.kubernetes.io/component" | toJson }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: {{ without $guarded "redis" | toJson }}}
        {{- end }}
    {{- if and (ne . "redis") $.Values.networkPolicy.workerClients }}
    - from: {{ toJson $.Values.networkPolicy.workerClients }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
{{- end }}
