{{- define "prefixgate.redis" -}}
{{- $keys := include "prefixgate.keysSecret" .root }}
command:
  - redis-server
  - --requirepass
  - $(REDIS_PASSWORD)
  - --maxmemory
  - {{ quote .values.maxMemory }}
  # Nothing is saved: gateways fill an empty Redis from their own copies.
  - --save
  - ""
ports: [{name: redis, containerPort: 6379}]
probes:
  readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
  livenessProbe: {tcpSocket: {port: redis}, failureThreshold: 6}
shutdown: 0
single: true
env:
  - {{ include "prefixgate.fromSecret" (list "REDIS_PASSWORD" $keys "redis-password") }}
{{- end }}

{{- if not .Values.redis.urlSecret }}
{{- $part := dict "root" . "component" "redis" "values" .Values.redis }}
{{- $_ := set $part "own" (include "prefixgate.redis" $part | fromYaml) }}
{{ include "prefixgate.deployment" $part }}
---
{{ include "prefixgate.service" $part }}
{{- end }}
