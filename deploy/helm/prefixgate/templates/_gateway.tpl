{{/* Takes a part, "gateway", "batches" or "picker", and gives its `own`. */}}
{{- define "prefixgate.gateway" -}}
{{- $values := .root.Values }}
{{- $name := include "prefixgate.name" .root }}
{{- $keys := include "prefixgate.keysSecret" .root }}
{{- $ownsBatches := eq .component "batches" }}
{{- $picks := eq .component "picker" }}
{{- $settings := include (ternary "prefixgate.pickerSettings" "prefixgate.settings" $picks) .root | fromYaml }}
{{- if $picks }}
command: [prefixgate, picker, --config=/etc/prefixgate/picker.yaml, --host=0.0.0.0, --port=8000]
ports:
  - {name: ext-proc, containerPort: 9002}
  - {name: grpc-health, containerPort: 9003}
  - {name: admin, containerPort: 8000}
probes: {{- include "prefixgate.probes" (list .values.startupSeconds "/health" "admin") | nindent 2 }}
{{- else }}
command: [prefixgate, serve, --config=/etc/prefixgate/config.yaml, --host=0.0.0.0, --port=8000]
ports:
  - {name: http, containerPort: 8000}
  {{- with .values.adminPort }}
  - {name: admin, containerPort: {{ int . }}}
  {{- end }}
probes: {{- include "prefixgate.probes" (list .values.startupSeconds "/ready" "http") | nindent 2 }}
{{- end }}
shutdown: {{ $settings.timeouts.shutdown }}
serviceAccount: {{ include "prefixgate.serviceAccount" . }}
single: {{ $ownsBatches }}
annotations:
  # Replaces the pods when a setting changes that they cannot reload.
  checksum/settings: {{ omit $settings "tenants" "pins" "workers" | toJson | sha256sum | quote }}
env:
  {{- include "prefixgate.cacheEnv" .root | nindent 2 }}
  {{- if or (not $picks) .values.requireKeys }}
  - {{ include "prefixgate.fromSecret" (list "PREFIXGATE_API_KEY" $keys "api-key") }}
  {{- end }}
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
  {{- else if and $values.batches.enabled (not $picks) }}
  - {name: PREFIXGATE_BATCH__OWNER_URL, value: "http://{{ $name }}-batches:8000"}
  {{- end }}

{{- $claims := dict "usage" $values.usageClaim }}
{{- if $ownsBatches }}
  {{- $_ := set $claims "batches" ($values.batches.existingClaim | default (print $name "-batches")) }}
{{- end }}
{{- $secrets := dict "tenant-keys" $values.tenantKeysSecret "certificate" (.values.tls).secret }}
volumes:
  {{- range $volume, $secret := $secrets }}{{ if $secret }}
  - {name: {{ $volume }}, secret: {secretName: {{ quote $secret }}}}
  {{- end }}{{ end }}
  - {name: settings, secret: {secretName: {{ $name }}-settings}}
  - {name: cache, emptyDir: {}}
  {{- range $volume, $claim := $claims }}{{ if $claim }}
  - {name: {{ $volume }}, persistentVolumeClaim: {claimName: {{ quote $claim }}}}
  {{- end }}{{ end }}
mounts:
  {{- range $volume, $secret := $secrets }}{{ if $secret }}
  - {name: {{ $volume }}, mountPath: /{{ $volume }}, readOnly: true}
  {{- end }}{{ end }}
  - {name: settings, mountPath: /etc/prefixgate, readOnly: true}
  - {name: cache, mountPath: /cache}
  {{- range $volume, $claim := $claims }}{{ if $claim }}
  - {name: {{ $volume }}, mountPath: /{{ $volume }}}
  {{- end }}{{ end }}
{{- end }}
