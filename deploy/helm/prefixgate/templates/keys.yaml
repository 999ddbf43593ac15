{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "prefixgate.keysSecret" .)).data }}
apiVersion: v1
kind: Secret
metadata: {{- include "prefixgate.metadata" (dict "root" . "component" "keys") | nindent 2 }}
data:
  {{- range list "api-key" "admin-key" "worker-key" "hash-secret" "redis-password" }}
  {{ . }}: {{ get ($kept | default dict) . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
