{{- $part := dict "root" . "component" "gateway" }}
{{- $account := include "prefixgate.partName" $part }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
automountServiceAccountToken: false

{{- $namespaces := list }}
{{- range include "prefixgate.pools" . | fromJson }}
  {{- $namespaces = append $namespaces ((.service).namespace | default $.Release.Namespace) }}
{{- end }}
{{- range uniq $namespaces }}
{{- /* Releases of one name, in two namespaces, may watch the same third. */}}
{{- $name := printf "%s:%s" $.Release.Namespace $account }}
{{- $metadata := include "prefixgate.metadata" $part | fromYaml | merge (dict "name" $name "namespace" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
