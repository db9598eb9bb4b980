{{- define "disagg.proxyDefaults" -}}
{{ include "disagg.restricted" . }}
{{- $variables := dict
  "api-keys" "DISAGG_API_KEYS" "admin-key" "ADMIN_KEY" "monitor-key" "MONITOR_KEY"
  "hf-token" "HF_TOKEN" "shared-state" "SHARED_STATE" }}
env:
  {{- include "disagg.secretVariable" (list . "DISAGG_INTERNAL_REQUEST_AUTH_KEY" "handoff-key") | nindent 2 }}
  {{- if .Values.valkey.enabled }}
  {{- include "disagg.secretVariable" (list . "VALKEY_PASSWORD" "valkey-password") | nindent 2 }}
  {{- end }}
  {{- range .Values.secret.entries }}
  {{- include "disagg.secretVariable" (list $ (get $variables .) .) | nindent 2 }}
  {{- end }}
volumes:
  - {name: config, configMap: {name: {{ .Release.Name }}-proxy}}
  - {name: models, emptyDir: {}}  # for a router's tokenizer
  - {name: tmp, emptyDir: {}}
volumeMounts:
  - {name: config, mountPath: /etc/disagg-server, readOnly: true}
  - {name: models, mountPath: /var/cache/huggingface}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- $name := printf "%s-proxy" .Release.Name }}
{{- $config := include "disagg.proxyConfig" . }}
{{- with include "disagg.merge" (list (include "disagg.proxyDefaults" . | fromYaml) .Values.proxy) | fromJson }}
{{- $scheme := ternary "" ", scheme: HTTPS" (empty .config.proxy.tls_cert_file) }}
apiVersion: v1
kind: ConfigMap
{{ include "disagg.metadata" (list $ $name) }}
data:
  proxy.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
{{ include "disagg.metadata" (list $ $name) }}
  {{- with .service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if ne .service.type "ClusterIP" }}
  type: {{ .service.type }}
  {{- end }}
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: http, port: {{ .service.port }}, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
{{ include "disagg.metadata" (list $ $name) }}
spec:
  replicas: {{ .replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels:
        {{- include "disagg.labels" (list $ $name) | nindent 8 }}
        {{- with .podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- $annotations := dict "checksum/config" (sha256sum $config) }}
      {{- /* Each pod has counters of its own, so it must not be scraped through the Service. */}}
      {{- if not $.Values.serviceMonitor.enabled }}
        {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .config.port) "prometheus.io/path" "/metrics") }}
        {{- if $scheme }}{{ $_ := set $annotations "prometheus.io/scheme" "https" }}{{ end }}
      {{- end }}
      annotations:
        {{- mergeOverwrite $annotations (.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # More than shutdown_grace plus drain_timeout.
      terminationGracePeriodSeconds: {{ addf .config.proxy.shutdown_grace .config.proxy.drain_timeout 5 | ceil }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      {{- include "disagg.podFields" (list $ .) | nindent 6 }}
      containers:
        - name: proxy
          image: {{ include "disagg.image" $ | quote }}
          args: [disaggregated, -c, /etc/disagg-server/proxy.yaml]
          ports:
            - {name: http, containerPort: {{ .config.port }}}
          startupProbe:
            httpGet: {path: /live, port: http{{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http{{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          # Not /health, which fails for want of workers: a restart would not bring them back.
          livenessProbe:
            httpGet: {path: /live, port: http{{ $scheme }}}
            timeoutSeconds: 5
          {{- include "disagg.containerFields" . | nindent 10 }}
{{- with .disruptionBudget }}
---
{{ include "disagg.disruptionBudget" (list $ $name .) }}
{{- end }}
{{- end }}
