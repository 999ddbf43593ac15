{{/* The gateways' config.yaml. Keys and the Redis URL come from the environment instead. */}}
{{- define "prefixgate.settings" -}}
{{- $services := list }}
{{- range $name, $pool := include "prefixgate.pools" . | fromJson }}
  {{- $own := include "prefixgate.partName" (dict "root" $ "component" (print "pool-" $name)) }}
  {{- $service := $pool.service | default (dict "name" $own) }}
  {{- $entry := dict "service" $service.name "labels" (set $pool.labels "pool" $name) }}
  {{- $optional := dict "namespace" $service.namespace "port" $service.port
        "api_key" $pool.apiKey "hourly_cost" $pool.hourlyCost "cache_tokens" $pool.cacheTokens
        "events_port" $pool.eventsPort "replay_port" $pool.replayPort }}
  {{- range $key, $value := $optional }}
    {{- if not (kindIs "invalid" $value) }}{{ $_ := set $entry $key $value }}{{ end }}
  {{- end }}
  {{- if ne $pool.role "both" }}{{ $_ := set $entry "role" $pool.role }}{{ end }}
  {{- if dig "shortPrefillsFirst" (and (not $pool.service) (eq $pool.engine "vllm")) $pool }}
    {{- $_ := set $entry "short_prefills_first" true }}
  {{- end }}
  {{- if and (not $pool.service) (eq $pool.engine "vllm") $pool.cacheEvents }}
    {{- $entry = merge $entry (include "prefixgate.vllmPorts" $ | fromYaml) }}
  {{- end }}
  {{- $services = append $services $entry }}
{{- end }}

{{- $ours := dict "discovery" (dict "kubernetes" $services) }}
{{- if .Values.usageClaim }}
  {{- $_ := set $ours "usage" (dict "output" "folder" "folder" "/usage") }}
{{- end }}
{{- $defaults := dict "redis" (dict "namespace" (print .Release.Namespace "." .Release.Name)) }}
{{- mergeOverwrite $defaults (deepCopy .Values.settings) $ours | toYaml }}
{{- end }}
