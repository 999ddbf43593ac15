{{/* Every pool with its defaults filled in, as JSON. */}}
{{- define "prefixgate.pools" -}}
{{- $pools := dict }}
{{- range $name, $given := .Values.pools }}
  {{- if not (kindIs "invalid" $given) }}
    {{- $_ := set $pools $name (mergeOverwrite (deepCopy $.Values.poolDefaults) $given) }}
  {{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* Takes a pool. vLLM and SGLang add their data-parallel rank to both, so there they lie apart. */}}
{{- define "prefixgate.eventPorts" -}}
events_port: 5557
replay_port: {{ ternary 5558 5657 (eq .engine "prefixgate") }}
{{- end }}

{{/* Ours need its key. Other engines' give prompts to any pod that can reach them. */}}
{{- define "prefixgate.hasEvents" -}}
{{- if dig "cacheEvents" (eq .engine "prefixgate") . }}true{{ end }}
{{- end }}

{{/* For vLLM's and SGLang's --kv-events-config. */}}
{{- define "prefixgate.eventsConfig" -}}
{{- $ports := include "prefixgate.eventPorts" . | fromYaml }}
publisher: zmq
endpoint: tcp://*:{{ $ports.events_port }}
replay_endpoint: tcp://*:{{ $ports.replay_port }}
{{- end }}

{{- define "prefixgate.usesNixl" -}}
{{- if or .kvTransfer (ne .role "both") }}true{{ end }}
{{- end }}

{{/* vLLM's --kv-transfer-config for a pool, if it needs one. */}}
{{- define "prefixgate.vllmConnector" -}}
{{- $connectors := list }}
{{- if include "prefixgate.usesNixl" . }}
  {{- $role := ternary "kv_producer" "kv_consumer" (eq .role "prefill") }}
  {{- $connectors = append $connectors (dict "kv_connector" "NixlConnector" "kv_role" $role) }}
{{- end }}
{{- with .hostCacheGiB }}
  {{- $size := dict "cpu_bytes_to_use" (mul . 1073741824) }}
  {{- $connectors = append $connectors (dict "kv_connector" "OffloadingConnector"
        "kv_role" "kv_both" "kv_connector_extra_config" $size) }}
{{- end }}
{{- with $connectors }}
  {{- $both := dict "kv_connector" "MultiConnector" "kv_role" "kv_both"
        "kv_connector_extra_config" (dict "connectors" .) }}
  {{- $config := ternary (first .) $both (eq (len .) 1) }}
  {{- set $config "kv_load_failure_policy" "recompute" | toJson }}
{{- end }}
{{- end }}

{{/* Each engine's command, key variable and port for KV transfer. They take a pool. */}}
{{- define "prefixgate.engine.prefixgate" -}}
keyVariable: PREFIXGATE_WORKER_API_KEY
command:
  - prefixgate
  - worker
  - {{ printf "--model=%s" .model | quote }}
  - {{ printf "--served-name=%s" (.servedName | default .model) | quote }}
  - --host=0.0.0.0
  - --port=8000
  - --cache-events={{ dig "cacheEvents" true . }}
  {{- if include "prefixgate.hasEvents" . }}
  - --events-port={{ (include "prefixgate.eventPorts" . | fromYaml).events_port }}
  {{- end }}
  {{- if not (dig "shortPrefillsFirst" true .) }}
  - --order=arrival
  {{- end }}
{{- end }}

{{- define "prefixgate.engine.vllm" -}}
keyVariable: VLLM_API_KEY
{{- if include "prefixgate.usesNixl" . }}
transferPort: 5600
env:
  - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: VLLM_NIXL_SIDE_CHANNEL_PORT, value: "5600"}
{{- end }}
command:
  - vllm
  - serve
  - {{ .model | quote }}
  - {{ printf "--served-model-name=%s" (.servedName | default .model) | quote }}
  - --host=0.0.0.0
  - --port=8000
  - --enable-prompt-tokens-details
  {{- /* Without this, SIGTERM aborts open requests. */}}
  - --shutdown-timeout=120
  {{- if dig "shortPrefillsFirst" true . }}
  - --long-prefill-token-threshold=2048
  {{- end }}
  {{- with include "prefixgate.vllmConnector" . }}
  - --kv-transfer-config
  - {{ quote . }}
  {{- end }}
  {{- if .cacheEvents }}
  - --kv-events-config
  - {{ set (include "prefixgate.eventsConfig" . | fromYaml) "enable_kv_cache_events" true | toJson | quote }}
  {{- end }}
{{- end }}

{{- define "prefixgate.engine.sglang" -}}
keyVariable: SGLANG_API_KEY
{{- if eq .role "prefill" }}
transferPort: 8998
{{- end }}
command:
  - python3
  - -m
  - sglang.launch_server
  - {{ printf "--model-path=%s" .model | quote }}
  - {{ printf "--served-model-name=%s" (.servedName | default .model) | quote }}
  - --host=0.0.0.0
  - --port=8000
  - --api-key=$(SGLANG_API_KEY)
  - --enable-cache-report
  {{- if ne .role "both" }}
  - --disaggregation-mode={{ .role }}
  {{- end }}
  {{- if eq .role "decode" }}
  - --disaggregation-decode-enable-radix-cache
  {{- else if dig "shortPrefillsFirst" true . }}
  - --schedule-policy=shortest-prefill-first
  - --shortest-prefill-aging-factor=0.25
  {{- end }}
  {{- with .hostCacheGiB }}
  - --enable-hierarchical-cache
  - --hicache-size={{ int . }}
  {{- end }}
  {{- if .cacheEvents }}
  - --kv-events-config
  - {{ include "prefixgate.eventsConfig" . | fromYaml | toJson | quote }}
  {{- end }}
{{- end }}
