{{- if .Values.picker.enabled }}
{{- $values := mergeOverwrite (pick .Values.gateway "image" "startupSeconds" "rollout" "spreadOver" | deepCopy) .Values.picker }}
{{- $part := dict "root" . "component" "picker" "values" $values }}
{{- $_ := set $part "own" (include "prefixgate.gateway" $part | fromYaml) }}
{{ include "prefixgate.deployment" $part }}
---
{{ include "prefixgate.service" $part }}
---
{{ include "prefixgate.disruptionBudget" $part }}
{{- if $values.autoscaling.enabled }}
---
{{ include "prefixgate.autoscaler" $part }}
{{- end }}
{{- if not $values.existingPool }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- set (include "prefixgate.metadata" $part | fromYaml) "name" (include "prefixgate.inferencePool" .) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "prefixgate.allWorkers" . | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ include "prefixgate.partName" $part }}
    port: {number: 9002}
    failureMode: FailClose  # Only the picker has the workers' key.
{{- end }}
{{- end }}
