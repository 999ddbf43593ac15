{{- if .Values.batches.enabled }}
{{- $part := dict "root" . "component" "batches" "values" (omit .Values.gateway "service") }}
{{- $_ := set $part "own" (include "prefixgate.gateway" $part | fromYaml) }}
# Outside the main Service, so that replacing it interrupts only files and batches.
{{ include "prefixgate.deployment" $part }}
---
{{ include "prefixgate.service" $part }}
  publishNotReadyAddresses: true  # Results can be fetched while no worker is up.
{{- if not .Values.batches.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.batches.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.batches.size }}}
{{- end }}
{{- end }}
