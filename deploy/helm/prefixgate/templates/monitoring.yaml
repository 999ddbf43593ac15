{{- $part := dict "root" . "component" "gateway" "labels" .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
# Pods, not the Service: an unready gateway's metrics say why it is unready.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "prefixgate.allGateways" . | nindent 4 }}
  podMetricsEndpoints:
    {{- /* A picker has only an `admin` port, and a gateway with one serves no metrics on `http`. */}}
    {{- range ternary (list "admin") (list "http" "admin") (not (empty .Values.gateway.adminPort)) }}
    - port: {{ . }}
      interval: 15s
      authorization:
        credentials: {name: {{ include "prefixgate.keysSecret" $ | quote }}, key: admin-key}
    {{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
{{- $labels := merge (dict) .Values.monitoring.labels (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "prefixgate.metadata" (dict "root" . "component" "dashboard" "labels" $labels) | nindent 2 }}
data:
  prefixgate.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
