{{/* The proxy's config file: `proxy.config`, and what follows from the other values. */}}
{{- define "disagg.proxyConfig" -}}
{{- $config := deepCopy .Values.proxy.config }}
{{- $entries := .Values.secret.entries }}
{{- $added := dict "kubernetes" (dict
  "context_service" (printf "%s-context" .Release.Name)
  "generation_service" (printf "%s-generation" .Release.Name)
  "port_name" "http") }}

{{- if .Values.valkey.enabled }}
  {{- $_ := set $added "shared_state" (printf "redis://:${VALKEY_PASSWORD}@%s-valkey:6379" .Release.Name) }}
{{- else if has "shared-state" $entries }}
  {{- $_ := set $added "shared_state" "${SHARED_STATE}" }}
{{- else if not $config.proxy.shared_state }}
  {{- $_ := set $added "replicas" (max 1 .Values.proxy.replicas) }}
{{- end }}
{{- if has "admin-key" $entries }}{{ $_ := set $added "admin_key" "${ADMIN_KEY}" }}{{ end }}
{{- if has "monitor-key" $entries }}{{ $_ := set $added "monitor_key" "${MONITOR_KEY}" }}{{ end }}

{{- $models := dict }}
{{- range include "disagg.workers" . | fromJsonArray }}
  {{- $settings := get $models .modelName | default dict }}
  {{- $connector := include "disagg.kvConnector" . }}
  {{- if ne $connector "nixl" }}{{ $_ := set $settings "kv_connector" $connector }}{{ end }}
  {{- $_ := set $models .modelName $settings }}
{{- end }}
{{- /* A proxy that lists no models takes any name for its only one. */}}
{{- $added = mergeOverwrite $added (ternary (dict "models" $models) (first (values $models)) (gt (len $models) 1)) }}

{{- toYaml (mergeOverwrite (dict "proxy" $added) $config) }}
{{- end }}
