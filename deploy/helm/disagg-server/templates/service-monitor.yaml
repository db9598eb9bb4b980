{{- if .Values.serviceMonitor.enabled }}
{{- $name := printf "%s-proxy" .Release.Name }}
{{- $endpoint := dict "port" "http" "path" "/metrics" }}
{{- if .Values.proxy.config.proxy.tls_cert_file }}{{ $_ := set $endpoint "scheme" "https" }}{{ end }}
{{- if has "monitor-key" .Values.secret.entries }}
  {{- $credentials := dict "name" (include "disagg.secret" .) "key" "monitor-key" }}
  {{- $_ := set $endpoint "authorization" (dict "credentials" $credentials) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "disagg.metadata" (list . $name) }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  endpoints:
    {{- list (mergeOverwrite $endpoint .Values.serviceMonitor.endpoint) | toYaml | nindent 4 }}
{{- end }}
