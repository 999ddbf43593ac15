{{- define "prefixgate.worker" -}}
{{- $engine := include (print "prefixgate.engine." .values.engine) .values | fromYaml }}
{{- $keys := include "prefixgate.keysSecret" .root }}
command: {{ toJson $engine.command }}
ports:
  - {name: http, containerPort: 8000}
  {{- if include "prefixgate.hasEvents" .values }}
  {{- $ports := include "prefixgate.eventPorts" .values | fromYaml }}
  - {name: kv-events, containerPort: {{ $ports.events_port }}}
  - {name: kv-replay, containerPort: {{ $ports.replay_port }}}
  {{- end }}
  {{- with $engine.transferPort }}
  - {name: kv-transfer, containerPort: {{ . }}}
  {{- end }}
{{- if .root.Values.picker.enabled }}
labels: {{- include "prefixgate.allWorkers" .root | nindent 2 }}
annotations:
  prefixgate/traits: {{ include "prefixgate.traits" (list (trimPrefix "pool-" .component) .values) | quote }}
{{- end }}
probes: {{- include "prefixgate.probes" (list .values.startupSeconds "/health" "http") | nindent 2 }}
shutdown: 120
env:
  {{- include "prefixgate.cacheEnv" .root | nindent 2 }}
  - {{ include "prefixgate.fromSecret" (list $engine.keyVariable $keys "worker-key") }}
  {{- include "prefixgate.items" (list $engine.env) | indent 2 }}
volumes:
  {{- /* vLLM keeps its host tier there, and then only the pod's own memory limit applies. */}}
  {{- $limit := ternary (dict) (dict "sizeLimit" .values.sharedMemory) (and (eq .values.engine "vllm") (gt (int .values.hostCacheGiB) 0)) }}
  - {name: shm, emptyDir: {{ set $limit "medium" "Memory" | toJson }}}
  {{- with .values.cacheClaim }}
  - {name: cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- else }}
  - {name: cache, emptyDir: {}}
  {{- end }}
mounts:
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /cache}
{{- end }}

{{- range $name, $pool := include "prefixgate.pools" . | fromJson }}
{{- if not $pool.service }}
{{- $part := dict "root" $ "component" (print "pool-" $name) "values" $pool }}
{{- $_ := set $part "own" (include "prefixgate.worker" $part | fromYaml) }}
---
{{ include "prefixgate.deployment" $part }}
---
{{ include "prefixgate.service" $part }}
  clusterIP: None  # Gateways call the pods themselves.
---
{{ include "prefixgate.disruptionBudget" $part }}
{{- end }}
{{- end }}
