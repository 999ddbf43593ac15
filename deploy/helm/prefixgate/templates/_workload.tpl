{{/*
What gateways, workers and Redis have in common. Each template takes a part, with:
  values  its section of the values
  own     what sets it apart: command, env, port, probes, shutdown (its seconds after SIGTERM),
          and optionally volumes, mounts, annotations, serviceAccount and single (never two pods)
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
      labels: {{- include "prefixgate.selector" . | nindent 8 }}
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
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- include "prefixgate.items" (list .own.volumes .values.volumes) | indent 2 }}
containers:
  - name: main
    image: {{ .values.image | quote }}
    command: {{ toJson .own.command }}
    args: {{ .values.args | default list | toJson }}
    ports: [{{ toJson .own.port }}]
    resources: {{ toJson .values.resources }}
    env: {{- include "prefixgate.items" (list .own.env .values.env) | indent 6 }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      {{- include "prefixgate.items" (list .own.mounts .values.volumeMounts) | indent 6 }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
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
  {{- with .own.port }}
  ports:
    - name: {{ .name }}
      port: {{ ($.values.service).port | default .containerPort | int }}
      targetPort: {{ .name }}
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

{{/* The items of several lists, a line each. */}}
{{- define "prefixgate.items" -}}
{{- range . }}{{ range . }}
- {{ toJson . }}
{{- end }}{{ end }}
{{- end }}
