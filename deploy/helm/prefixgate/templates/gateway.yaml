{{- $part := dict "root" . "component" "gateway" "values" .Values.gateway }}
{{- $_ := set $part "own" (include "prefixgate.gateway" $part | fromYaml) }}
{{- if .Values.gateway.enabled }}
{{ include "prefixgate.deployment" $part }}
---
{{ include "prefixgate.service" $part }}
  type: {{ .Values.gateway.service.type }}
---
{{ include "prefixgate.disruptionBudget" $part }}
{{- if .Values.gateway.autoscaling.enabled }}
---
{{ include "prefixgate.autoscaler" $part }}
{{- end }}
{{- end }}
---
# A Secret, since tenants have keys.
apiVersion: v1
kind: Secret
metadata: {{- include "prefixgate.metadata" (dict "root" . "component" "settings") | nindent 2 }}
data:
  config.yaml: {{ include "prefixgate.settings" . | b64enc }}
  {{- if .Values.picker.enabled }}
  picker.yaml: {{ include "prefixgate.pickerSettings" . | b64enc }}
  {{- end }}
