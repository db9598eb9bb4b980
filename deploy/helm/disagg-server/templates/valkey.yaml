{{- define "disagg.valkeyDefaults" -}}
{{ include "disagg.restricted" . }}
env:
  {{- include "disagg.secretVariable" (list . "VALKEY_PASSWORD" "valkey-password") | nindent 2 }}
{{- end }}

{{- if .Values.valkey.enabled }}
{{- $name := printf "%s-valkey" .Release.Name }}
{{- with include "disagg.merge" (list (include "disagg.valkeyDefaults" . | fromYaml) .Values.valkey) | fromJson }}
apiVersion: v1
kind: Service
{{ include "disagg.metadata" (list $ $name) }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: apps/v1
kind: Deployment
{{ include "disagg.metadata" (list $ $name) }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the proxies between them
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels:
        {{- include "disagg.labels" (list $ $name) | nindent 8 }}
        {{- with .podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "disagg.podFields" (list $ .) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote .image }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEY_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - {{ quote .maxMemory }}
            - --maxmemory-policy
            - volatile-lru
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: valkey}
          {{- include "disagg.containerFields" . | nindent 10 }}
{{- end }}
{{- end }}
