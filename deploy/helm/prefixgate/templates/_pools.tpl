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

{{/* vLLM adds its data-parallel rank to both, so they lie apart. */}}
{{- define "prefixgate.vllmPorts" -}}
events_port: 5557
replay_port: 5657
{{- end }}

{{/* Each engine's command and key variable. They take a pool. */}}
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
{{- end }}

{{- define "prefixgate.engine.vllm" -}}
keyVariable: VLLM_API_KEY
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
  {{- if .cacheEvents }}
  {{- $ports := include "prefixgate.vllmPorts" . | fromYaml }}
  - --kv-events-config
  - {{ dict "enable_kv_cache_events" true
         "endpoint" (print "tcp://*:" $ports.events_port)
         "replay_endpoint" (print "tcp://*:" $ports.replay_port) | toJson | quote }}
  {{- end }}
{{- end }}
