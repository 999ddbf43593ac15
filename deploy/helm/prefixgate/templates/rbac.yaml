{{/* Takes a part, with `namespaces` and `rules`. */}}
{{- define "prefixgate.access" -}}
{{- $account := include "prefixgate.serviceAccount" . }}
{{- $own := include "prefixgate.partName" . }}
{{- if eq $account $own }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "prefixgate.metadata" . | nindent 2 }}
  annotations: {{ toJson (get .root.Values .component).serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
{{- range uniq .namespaces }}
{{- /* Releases of one name, in two namespaces, may watch the same third. */}}
{{- $name := printf "%s:%s" $.root.Release.Namespace $own }}
{{- $metadata := include "prefixgate.metadata" $ | fromYaml | merge (dict "name" $name "namespace" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{ toJson $.rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- end }}
{{- end }}

{{- if or .Values.gateway.enabled .Values.batches.enabled }}
{{- $namespaces := list }}
{{- range include "prefixgate.pools" . | fromJson }}
  {{- $namespaces = append $namespaces ((.service).namespace | default $.Release.Namespace) }}
{{- end }}
{{- $slices := dict "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices") "verbs" (list "list" "watch") }}
{{ include "prefixgate.access" (dict "root" . "component" "gateway" "namespaces" $namespaces "rules" (list $slices)) }}
{{- end }}

{{- if .Values.picker.enabled }}
{{- $pods := dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list" "watch") }}
{{- $pool := dict "apiGroups" (list "inference.networking.k8s.io") "resources" (list "inferencepools")
      "resourceNames" (list (include "prefixgate.inferencePool" .)) "verbs" (list "get") }}
{{ include "prefixgate.access" (dict "root" . "component" "picker" "namespaces" (list .Release.Namespace) "rules" (list $pods $pool)) }}
{{- end }}
