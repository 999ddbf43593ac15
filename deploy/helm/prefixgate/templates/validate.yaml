{{/* The mistakes that values.schema.json cannot put into words. */}}
{{- $pools := include "prefixgate.pools" . | fromJson }}
{{- if not .Values.gateway.image }}
  {{- fail "gateway.image is missing: build deploy/docker/gateway.Dockerfile, and push it" }}
{{- end }}
{{- if not (or $pools .Values.settings.workers (.Values.settings.discovery).dns .Values.picker.existingPool) }}
  {{- fail "there are no workers: add a pool under `pools`" }}
{{- end }}

{{- $taken := dict
  "host" "the chart sets it" "admin_port" "use gateway.adminPort" "picker" "use the value `picker`"
  "port" "use gateway.service.port" "processes" "use gateway.replicas"
  "api_key" "use existingSecret" "admin_key" "use existingSecret" "secret" "use existingSecret"
  "worker_api_key" "use existingSecret" "redis.url" "use redis.urlSecret"
  "discovery.kubernetes" "use a pool with `service`" "usage.folder" "use usageClaim"
  "batch.folder" "use batches.enabled" "batch.owner_url" "use batches.enabled" }}
{{- range $path, $advice := $taken }}
  {{- $value := $.Values.settings }}
  {{- range splitList "." $path }}{{ $value = get ($value | default dict) . }}{{ end }}
  {{- if $value }}{{ fail (printf "settings.%s cannot be set: %s" $path $advice) }}{{ end }}
{{- end }}
{{- if and (not .Values.redis.urlSecret) (or (.Values.settings.redis).cluster (.Values.settings.redis).sentinels) }}
  {{- fail "settings.redis names a cluster or sentinels, which need redis.urlSecret" }}
{{- end }}

{{- range .Values.settings.tenants }}
  {{- if not (or .keys $.Values.tenantKeysSecret) }}
    {{- fail (printf "tenant %s has no keys: give them, or tenantKeysSecret" .name) }}
  {{- end }}
{{- end }}
{{- if not (or .Values.gateway.enabled .Values.picker.enabled) }}
  {{- fail "nothing would serve requests: enable the gateway or the picker" }}
{{- else if and .Values.ingress.enabled (not (and .Values.gateway.enabled .Values.ingress.host)) }}
  {{- fail "ingress needs ingress.host, and the gateway: a picker needs httpRoute" }}
{{- else if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs is missing: name your Gateway" }}
{{- else if and .Values.picker.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.proxies) }}
  {{- fail "networkPolicy.proxies is missing: select your Gateway's pods, which call the picker and the workers" }}
{{- end }}

{{- range $name, $pool := $pools }}
  {{- range $key, $_ := pick $pool.labels "pool" "tenant" "model" "worker" "outcome" "reason" "path" "day" "hour" }}
    {{- fail (printf "pools.%s.labels.%s is a reserved name: choose another" $name $key) }}
  {{- end }}
  {{- if $pool.service }}
    {{- range $key, $_ := omit (get $.Values.pools $name) "service" "apiKey" "labels" "hourlyCost" "cacheTokens" "eventsPort" "replayPort" "role" "shortPrefillsFirst" }}
      {{- fail (printf "pools.%s.%s has no effect on a Service that exists already" $name $key) }}
    {{- end }}
    {{- continue }}
  {{- end }}
  {{- range list "image" "model" }}
    {{- if not (get $pool .) }}{{ fail (printf "pools.%s.%s is missing" $name .) }}{{ end }}
  {{- end }}
  {{- range list "apiKey" "eventsPort" "replayPort" }}
    {{- if get $pool . }}{{ fail (printf "pools.%s.%s is only for a pool with `service`" $name .) }}{{ end }}
  {{- end }}
  {{- if and (eq $pool.engine "prefixgate") $pool.hostCacheGiB }}
    {{- fail (printf "pools.%s.hostCacheGiB: prefixgate's worker sizes its tier from its memory limit" $name) }}
  {{- end }}
  {{- if not $pool.autoscaling.enabled }}{{ continue }}{{ end }}

  {{- if not (and $.Values.monitoring.prometheusUrl (or $.Values.monitoring.podMonitor $.Values.monitoring.job)) }}
    {{- fail (printf "pools.%s.autoscaling needs monitoring.prometheusUrl, and monitoring.podMonitor or monitoring.job" $name) }}
  {{- else if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) }}
    {{- fail (printf "pools.%s.autoscaling.minReplicas is above maxReplicas" $name) }}
  {{- end }}
{{- end }}
