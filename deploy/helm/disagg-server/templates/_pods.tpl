{{/* The parts that the proxies', the workers' and Valkey's objects have in common. */}}

{{- define "disagg.secret" -}}
{{ .Values.secret.name | default .Release.Name }}
{{- end }}

{{- define "disagg.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag }}
{{- end }}

{{/* Takes the root and an object's name. */}}
{{- define "disagg.labels" -}}
{{- $ := first . -}}
app.kubernetes.io/name: {{ last . }}
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "disagg.metadata" -}}
metadata:
  name: {{ last . }}
  labels:
    {{- include "disagg.labels" . | nindent 4 }}
{{- end }}

{{/* An item of `env`. Takes the root, the variable's name and the Secret's entry. */}}
{{- define "disagg.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "disagg.secret" (first .) | quote }}, key: {{ index . 2 }}}
{{- end }}

{{/* What Pod Security's `restricted` level asks for. */}}
{{- define "disagg.restricted" -}}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/*
Merges a list of settings into JSON, the later over the earlier. Lists add up, except that a
variable, a volume or a mount takes the place of an earlier one, since Kubernetes allows only one.
*/}}
{{- define "disagg.merge" -}}
{{- $identities := dict "env" "name" "volumes" "name" "volumeMounts" "mountPath" }}
{{- $merged := dict }}
{{- range $settings := . }}
  {{- range $key, $value := deepCopy $settings }}
    {{- if kindIs "slice" $value }}
      {{- $id := get $identities $key }}
      {{- $items := get $merged $key | default list }}
      {{- range $new := $value }}
        {{- $kept := list }}
        {{- $replaces := false }}
        {{- range $old := $items }}
          {{- if and $id (eq (get $old $id) (get $new $id)) }}
            {{- $old = $new }}
            {{- $replaces = true }}
          {{- end }}
          {{- $kept = append $kept $old }}
        {{- end }}
        {{- $items = ternary $kept (append $kept $new) $replaces }}
      {{- end }}
      {{- $_ := set $merged $key $items }}
    {{- else if kindIs "map" $value }}
      {{- $_ := set $merged $key (mergeOverwrite (get $merged $key | default dict) $value) }}
    {{- else if not (kindIs "invalid" $value) }}
      {{- $_ := set $merged $key $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $merged }}
{{- end }}

{{/* The fields of a pod's spec that come from settings. Takes the root and the settings. */}}
{{- define "disagg.podFields" -}}
{{- $settings := last . }}
{{- $fields := pick $settings "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" "volumes" }}
{{- $_ := set $fields "securityContext" $settings.podSecurityContext }}
{{- /* Or a Service named vllm would set VLLM_PORT to a URL, which vLLM refuses. */}}
{{- $_ := set $fields "enableServiceLinks" false }}
{{- with (first .).Values.imagePullSecrets }}{{ $_ := set $fields "imagePullSecrets" . }}{{ end }}
{{- toYaml $fields }}
{{- end }}

{{- define "disagg.containerFields" -}}
{{ pick . "imagePullPolicy" "env" "envFrom" "resources" "securityContext" "volumeMounts" | toYaml }}
{{- end }}

{{/* Takes the root, a Deployment's name and the budget. minAvailable overrides maxUnavailable. */}}
{{- define "disagg.disruptionBudget" -}}
{{- $name := index . 1 }}
{{- $budget := last . -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "disagg.metadata" (initial .) }}
spec:
  {{- ternary (omit $budget "maxUnavailable") $budget (hasKey $budget "minAvailable") | toYaml | nindent 2 }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
{{- end }}
