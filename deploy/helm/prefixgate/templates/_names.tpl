{{/* Takes the root. */}}
{{- define "prefixgate.name" -}}
{{ .Release.Name }}{{ if not (contains "prefixgate" .Release.Name) }}-prefixgate{{ end }}
{{- end }}

{{- define "prefixgate.keysSecret" -}}
{{ .Values.existingSecret | default (printf "%s-keys" (include "prefixgate.name" .)) }}
{{- end }}

{{/* Selects every gateway, the one that owns the batches and the pickers too. */}}
{{- define "prefixgate.allGateways" -}}
matchLabels:
  app.kubernetes.io/name: prefixgate
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [gateway, batches, picker]}
{{- end }}

{{/* What the InferencePool selects: every worker that this release runs. */}}
{{- define "prefixgate.allWorkers" -}}
prefixgate/worker-of: {{ .Release.Name | quote }}
{{- end }}

{{/* The rest take a part: (dict "root" $ "component" NAME). */}}
{{- define "prefixgate.partName" -}}
{{- $name := printf "%s-%s" (include "prefixgate.name" .root) .component }}
{{- if gt (len $name) 63 }}
  {{- fail (printf "%s is over 63 characters: shorten the release's or the pool's name" $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "prefixgate.selector" -}}
app.kubernetes.io/name: prefixgate
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "prefixgate.metadata" -}}
name: {{ include "prefixgate.partName" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- $ours := include "prefixgate.selector" . | fromYaml }}
  {{- merge $ours (.labels | default dict) .root.Values.commonLabels | toYaml | nindent 2 }}
{{- end }}

{{/* For "gateway" or "picker". The batches' gateway uses the former's. */}}
{{- define "prefixgate.serviceAccount" -}}
{{- $component := ternary "picker" "gateway" (eq .component "picker") }}
{{- $values := get .root.Values $component }}
{{- $given := $values.podSpec.serviceAccountName | default $values.serviceAccount.name }}
{{- $given | default (printf "%s-%s" (include "prefixgate.name" .root) $component) }}
{{- end }}
