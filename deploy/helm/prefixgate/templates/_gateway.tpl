{{/* Takes a part, "gateway" or "batches", and gives its `own`. */}}
{{- define "prefixgate.gateway" -}}
{{- $values := .root.Values }}
{{- $name := include "prefixgate.name" .root }}
{{- $keys := include "prefixgate.keysSecret" .root }}
{{- $ownsBatches := eq .component "batches" }}
{{- $settings := include "prefixgate.settings" .root | fromYaml }}
command: [prefixgate, serve, --config=/etc/prefixgate/config.yaml, --host=0.0.0.0, --port=8000]
port: {name: http, containerPort: 8000}
probes: {{- include "prefixgate.probes" (list .values.startupSeconds "/ready") | nindent 2 }}
shutdown: {{ $settings.timeouts.shutdown }}
serviceAccount: {{ $name }}-gateway
single: {{ $ownsBatches }}
annotations:
  # Replaces the pods when a setting changes that they cannot reload.
  checksum/settings: {{ omit $settings "tenants" "pins" "workers" | toJson | sha256sum | quote }}
env:
  {{- include "prefixgate.cacheEnv" .root | nindent 2 }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_API_KEY" $keys "api-key") }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_ADMIN_KEY" $keys "admin-key") }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_WORKER_API_KEY" $keys "worker-key") }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_SECRET" $keys "hash-secret") }}
  {{- with $values.redis.urlSecret }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_REDIS__URL" . "url") }}
  {{- else }}
  - {{ include "prefixgate.fromSecret" (list "REDIS_PASSWORD" $keys "redis-password") }}
  - {name: PREFIXGATE_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@{{ $name }}-redis:6379"}
  {{- end }}
  {{- if $ownsBatches }}
  - {name: PREFIXGATE_BATCH__FOLDER, value: /batches/data}
  {{- else if $values.batches.enabled }}
  - {name: PREFIXGATE_BATCH__OWNER_URL, value: "http://{{ $name }}-batches:8000"}
  {{- end }}

{{- $claims := dict "usage" $values.usageClaim }}
{{- if $ownsBatches }}
  {{- $_ := set $claims "batches" ($values.batches.existingClaim | default (print $name "-batches")) }}
{{- end }}
volumes:
  - {name: settings, secret: {secretName: {{ $name }}-settings}}
  - {name: cache, emptyDir: {}}
  {{- range $volume, $claim := $claims }}{{ if $claim }}
  - {name: {{ $volume }}, persistentVolumeClaim: {claimName: {{ quote $claim }}}}
  {{- end }}{{ end }}
mounts:
  - {name: settings, mountPath: /etc/prefixgate, readOnly: true}
  - {name: cache, mountPath: /cache}
  {{- range $volume, $claim := $claims }}{{ if $claim }}
  - {name: {{ $volume }}, mountPath: /{{ $volume }}}
  {{- end }}{{ end }}
{{- end }}
