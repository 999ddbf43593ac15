{{/* What gateways and pickers are told of a pool's workers, as JSON. Takes (list NAME POOL). */}}
{{- define "prefixgate.traits" -}}
{{- $pool := last . }}
{{- $traits := dict "labels" (set $pool.labels "pool" (first .)) }}
{{- $optional := dict "hourly_cost" $pool.hourlyCost "cache_tokens" $pool.cacheTokens
      "events_port" $pool.eventsPort "replay_port" $pool.replayPort }}
{{- range $key, $value := $optional }}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $traits $key $value }}{{ end }}
{{- end }}
{{- $runsVllm := and (not $pool.service) (eq $pool.engine "vllm") }}
{{- if ne $pool.role "both" }}{{ $_ := set $traits "role" $pool.role }}{{ end }}
{{- if dig "shortPrefillsFirst" $runsVllm $pool }}{{ $_ := set $traits "short_prefills_first" true }}{{ end }}
{{- if and $runsVllm $pool.cacheEvents }}
  {{- $traits = merge $traits (include "prefixgate.eventPorts" $pool | fromYaml) }}
{{- end }}
{{- toJson $traits }}
{{- end }}

{{/* The gateways' config.yaml. Keys and the Redis URL come from the environment instead. */}}
{{- define "prefixgate.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- $services := list }}
{{- $models := dict }}
{{- range $settings.models }}{{ $_ := set $models .name . }}{{ end }}
{{- range $name, $pool := include "prefixgate.pools" . | fromJson }}
  {{- $own := include "prefixgate.partName" (dict "root" $ "component" (print "pool-" $name)) }}
  {{- $service := $pool.service | default (dict "name" $own "port" "http") }}
  {{- $entry := include "prefixgate.traits" (list $name $pool) | fromJson }}
  {{- range $key, $value := dict "service" $service.name "namespace" $service.namespace "port" $service.port "api_key" $pool.apiKey }}
    {{- if $value }}{{ $_ := set $entry $key $value }}{{ end }}
  {{- end }}
  {{- $services = append $services $entry }}
  {{- $least := ternary $pool.autoscaling.minReplicas $pool.replicas $pool.autoscaling.enabled }}
  {{- if and (not $pool.service) (eq (int $least) 0) }}
    {{- $model := $pool.servedName | default $pool.model }}
    {{- $_ := set $models $model (merge (dict "name" $model "scales_to_zero" true) (get $models $model | default dict)) }}
  {{- end }}
{{- end }}
{{- range $settings.tenants }}
  {{- if not .keys }}{{ $_ := set . "keys_file" (print "/tenant-keys/" .name) }}{{ end }}
{{- end }}

{{- $ours := dict "discovery" (dict "kubernetes" $services) }}
{{- if $models }}
  {{- $listed := list }}
  {{- range $models }}{{ $listed = append $listed . }}{{ end }}
  {{- $_ := set $ours "models" $listed }}
{{- end }}
{{- with .Values.gateway.adminPort }}{{ $_ := set $ours "admin_port" (int .) }}{{ end }}
{{- if .Values.usageClaim }}
  {{- $_ := set $ours "usage" (dict "output" "folder" "folder" "/usage") }}
{{- end }}
{{- $defaults := dict "redis" (dict "namespace" (print .Release.Namespace "." .Release.Name)) }}
{{- mergeOverwrite $defaults $settings $ours | toYaml }}
{{- end }}

{{/* The pickers' are the same, but they follow the InferencePool. */}}
{{- define "prefixgate.pickerSettings" -}}
{{- $settings := omit (include "prefixgate.settings" . | fromYaml) "admin_port" }}
{{- $_ := set $settings "discovery" (dict "inference_pools" (list (include "prefixgate.inferencePool" .))) }}
{{- with .Values.picker }}
  {{- $picker := dict "tls" .tls.enabled "fallbacks" (int .fallbacks) }}
  {{- if .tls.secret }}{{ $_ := set $picker "certificate_folder" "/certificate" }}{{ end }}
  {{- $_ := set $settings "picker" $picker }}
  {{- if not .requireKeys }}
    {{- $settings = set (omit $settings "tenants") "allow_public_without_keys" true }}
  {{- end }}
{{- end }}
{{- toYaml $settings }}
{{- end }}

{{- define "prefixgate.inferencePool" -}}
{{ .Values.picker.existingPool | default (include "prefixgate.name" .) }}
{{- end }}
