{{- define "disagg.workerDefaults" -}}
{{- $ := first . }}
{{- $worker := last . }}
ports:
  - {name: http, containerPort: 8001}
{{- if has "hf-token" $.Values.secret.entries }}
env:
  {{- include "disagg.secretVariable" (list $ "HF_TOKEN" "hf-token") | nindent 2 }}
{{- end }}
{{- with $worker.gpus }}
resources:
  limits: { {{- quote $worker.gpuResource }}: {{ . }}}
{{- end }}
volumes:
  - {name: models, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
volumeMounts:
  - {name: models, mountPath: /var/cache/huggingface}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "disagg.workerConfigVolume" -}}
volumes:
  - {name: config, configMap: {name: {{ .name }}}}
volumeMounts:
  - {name: config, mountPath: /etc/worker, readOnly: true}
{{- end }}

{{- $workers := include "disagg.workers" . | fromJsonArray }}
{{- range $role := list "context" "generation" }}
{{- $name := printf "%s-%s" $.Release.Name $role }}
---
apiVersion: v1
kind: Service
{{ include "disagg.metadata" (list $ $name) }}
spec:
  clusterIP: None  # the proxy picks a pod itself
  {{- /* Pods made before there was a chart have only their name, and must stay in the Service. */}}
  {{- if omit $.Values.pools "default" }}
  selector: {disagg-server/service: {{ $name }}}
  {{- else }}
  selector: {app.kubernetes.io/name: {{ $name }}}
  {{- end }}
  ports:
    - {name: http, port: 8001, targetPort: http}
{{- end }}

{{- range $own := $workers }}
{{- $levels := list
  (include "disagg.workerDefaults" (list $ $own) | fromYaml)
  (include (ternary "disagg.cpuPod" "disagg.gpuPod" (has .engine (list "cpu" "sim"))) . | fromYaml)
  (include "disagg.engine" (list $ $own) | fromYaml) }}
{{- if or .config (last $levels).config }}
  {{- $levels = append $levels (include "disagg.workerConfigVolume" . | fromYaml) }}
{{- end }}
{{- with include "disagg.merge" (append $levels $own) | fromJson }}
{{- $annotations := .podAnnotations | default dict }}
{{- if .config }}
{{- $_ := set $annotations "checksum/config" (toYaml .config | sha256sum) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "disagg.metadata" (list $ .name) }}
data:
  config.yaml: |
    {{- toYaml .config | nindent 4 }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "disagg.metadata" (list $ .name) }}
spec:
  {{- if not .maxReplicas }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      {{- toYaml .rollingUpdate | nindent 6 }}
  minReadySeconds: 5  # for the proxies to probe a new pod before an old one goes
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .name }}}
  template:
    metadata:
      labels:
        {{- include "disagg.labels" (list $ .name) | nindent 8 }}
        disagg-server/service: {{ .service }}
        {{- with .revision }}
        disagg-server/revision: {{ quote . }}
        {{- end }}
        {{- with .podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .drainSeconds 10 }}  # more than the preStop sleep
      {{- include "disagg.podFields" (list $ .) | nindent 6 }}
      containers:
        - name: worker
          image: {{ quote .image }}
          {{- with .command }}
          command:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          args:
            {{- range .args }}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          ports:
            {{- toYaml .ports | nindent 12 }}
          # A terminating pod gets nothing new. This holds SIGTERM back while it finishes the rest.
          lifecycle:
            preStop:
              sleep: {seconds: {{ .drainSeconds }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            {{- with .probeSeconds }}
            timeoutSeconds: {{ . }}
            {{- end }}
            failureThreshold: {{ div .startupSeconds 2 }}  # it may have a model to download
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: {{ .probeSeconds | default 5 }}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: {{ .probeSeconds | default 10 }}
            failureThreshold: 6
          {{- include "disagg.containerFields" . | nindent 10 }}
{{- if .disruptionBudget }}
---
{{ include "disagg.disruptionBudget" (list $ .name .disruptionBudget) }}
{{- end }}
{{- end }}
{{- end }}
