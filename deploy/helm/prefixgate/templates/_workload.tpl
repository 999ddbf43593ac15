{{/*
What gateways, workers and Redis have in common. Each template takes a part, with:
  values  its section of the values
  own     what sets it apart: command, env, ports, probes, shutdown (its seconds after SIGTERM),
          and optionally volumes, mounts, labels, annotations,
          serviceAccount and single (never two pods)
*/}}
{{- define "prefixgate.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "prefixgate.metadata" . | nindent 2 }}
spec:
  {{- if .own.single }}
  replicas: 1
  strategy: {type: Recreate}
  {{- else }}
  {{- if not (.values.autoscaling).enabled }}
  replicas: {{ int .values.replicas }}
  {{- end }}
  minReadySeconds: {{ int .values.rollout.minReadySeconds }}
  progressDeadlineSeconds: {{ add .values.startupSeconds .values.rollout.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{ pick .values.rollout "maxSurge" "maxUnavailable" | toJson }}
  {{- end }}
  selector:
    matchLabels: {{- include "prefixgate.selector" . | nindent 6 }}
  template:
    metadata:
      {{- $selector := include "prefixgate.selector" . | fromYaml }}
      labels: {{ merge $selector (.own.labels | default dict) .values.podLabels .root.Values.commonLabels | toJson }}
      annotations: {{ merge (dict) (.own.annotations | default dict) .values.podAnnotations | toJson }}
    spec:
      {{- range $key, $_ := pick .values.podSpec "containers" "volumes" }}
        {{- fail (printf "podSpec.%s would replace the chart's own in %s" $key $.component) }}
      {{- end }}
      {{- $pod := include "prefixgate.pod" . | fromYaml }}
      {{- mergeOverwrite $pod .values.podSpec | toYaml | nindent 6 }}
{{- end }}

{{- define "prefixgate.pod" -}}
{{- $delay := int (.values.rollout).stopDelaySeconds }}
serviceAccountName: {{ .own.serviceAccount | default "default" }}
automountServiceAccountToken: {{ hasKey .own "serviceAccount" }}
# A Service named vllm would set VLLM_PORT, which vLLM reads.
enableServiceLinks: false
# As process 1, a server that is still loading would ignore SIGTERM.
shareProcessNamespace: true
terminationGracePeriodSeconds: {{ add $delay (ceil .own.shutdown) 10 }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
securityContext: {{ include "prefixgate.overridden" (list .root.Values.podSecurityContext .values.podSecurityContext) }}
{{- if and .values.spreadOver (not .own.single) }}
topologySpreadConstraints:
  {{- range .values.spreadOver }}
  - topologyKey: {{ quote . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {{ include "prefixgate.selector" $ | fromYaml | toJson }}}
  {{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- include "prefixgate.items" (list .own.volumes .values.volumes) | indent 2 }}
containers:
  - name: main
    image: {{ .values.image | quote }}
    command: {{ toJson .own.command }}
    args: {{ .values.args | default list | toJson }}
    ports: {{ toJson .own.ports }}
    resources: {{ toJson .values.resources }}
    env: {{- include "prefixgate.items" (list .own.env .values.env) | indent 6 }}
    envFrom: {{ .values.envFrom | default list | toJson }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- include "prefixgate.items" (list .own.mounts .values.volumeMounts) | indent 6 }}
    securityContext: {{ include "prefixgate.overridden" (list .root.Values.securityContext .values.securityContext) }}
    {{- if $delay }}
    # Requests still arrive until everyone has heard that the pod is ending.
    lifecycle: {preStop: {sleep: {seconds: {{ $delay }}}}}
    {{- end }}
    {{- toYaml .own.probes | nindent 4 }}
{{- end }}

{{- define "prefixgate.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "prefixgate.metadata" . | nindent 2 }}
  {{- with (.values.service).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector: {{- include "prefixgate.selector" . | nindent 4 }}
  ports:
    {{- range .own.ports }}
    {{- if ne .name "admin" }}
    - name: {{ .name }}
      port: {{ eq .name "http" | ternary ($.values.service).port nil | default .containerPort | int }}
      targetPort: {{ .name }}
      appProtocol: {{ get (dict "http" "http" "ext-proc" "http2" "grpc-health" "grpc") .name | default "tcp" }}
    {{- end }}
    {{- end }}
{{- end }}

{{/* One pod at a time, and broken ones freely, so no number of replicas blocks a node's drain. */}}
{{- define "prefixgate.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "prefixgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "prefixgate.selector" . | nindent 6 }}
{{- end }}

{{/* Takes (list DEFAULTS OWN), as JSON. A field of its own replaces the default, and null removes it. */}}
{{- define "prefixgate.overridden" -}}
{{- $result := deepCopy (first .) }}
{{- range $key, $value := last . }}
  {{- $_ := set $result $key $value }}
  {{- if kindIs "invalid" $value }}{{ $_ := unset $result $key }}{{ end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{- define "prefixgate.autoscaler" -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "prefixgate.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "prefixgate.partName" . }}}
  {{- with .values.autoscaling }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: AverageValue, averageValue: {{ quote .cpu }}}}
  {{- end }}
{{- end }}

{{/* The items of several lists, a line each. */}}
{{- define "prefixgate.items" -}}
{{- range . }}{{ range . }}
- {{ toJson . }}
{{- end }}{{ end }}
{{- end }}
