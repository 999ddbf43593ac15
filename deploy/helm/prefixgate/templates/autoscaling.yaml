{{- $job := .Values.monitoring.job | default (printf "%s/%s-gateway" .Release.Namespace (include "prefixgate.name" .)) }}
{{- $pools := include "prefixgate.pools" . | fromJson }}
{{- $sharers := dict }}
{{- range $pools }}{{ if and .autoscaling.enabled (not .service) }}
  {{- $model := .servedName | default .model }}
  {{- $_ := set $sharers $model (add1 (get $sharers $model | default 0)) }}
{{- end }}{{ end }}

{{- range $name, $pool := $pools }}
{{- if and $pool.autoscaling.enabled (not $pool.service) }}
{{- $part := dict "root" $ "component" (print "pool-" $name) }}
{{- with $pool.autoscaling }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "prefixgate.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "prefixgate.partName" $part }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- if eq (int .minReplicas) 0 }}
  pollingInterval: 5
  cooldownPeriod: {{ int .scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "prefixgate.partName" $part }}
      behavior:
        # The queue stays long while new workers load, so growth is paced.
        scaleUp:
          policies: [{type: Percent, value: 100, periodSeconds: 180}]
        # A worker that goes takes its cache with it.
        scaleDown:
          stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: {{ int .scaleDownSeconds }}}]
  # The larger answer wins, so open requests keep a busy pool with no queue from shrinking.
  triggers:
    {{- range $metric, $target := dict "queued_work_seconds" .queuedSeconds "open_requests" .openRequests }}
    {{- $model := $pool.servedName | default $pool.model }}
    {{- $idle := printf "0 * max(up{job=%q} == 1)" $job }}
    {{- $own := printf "sum(prefixgate_%s{job=%q,model=%q,pool=%q})" $metric $job $model $name }}
    {{- /* What no worker has yet is shared among the model's autoscaled pools. It wakes them from zero. */}}
    {{- $held := printf "sum(prefixgate_%s{job=%q,model=%q,pool=\"\"}) / %d" $metric $job $model (get $sharers $model) }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.monitoring.prometheusUrl }}
        query: {{ printf "avg_over_time(((%s or %s) + (%s or %s))[1m:10s])" $own $idle $held $idle | quote }}
        threshold: {{ toJson $target | quote }}
        ignoreNullValues: "false"  # With no gateway scraped, the pool keeps its size.
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
