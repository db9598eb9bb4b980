{{- $keda := .Values.keda }}
{{- $workers := include "disagg.workers" . | fromJsonArray }}
{{- $matchers := $keda.matchers | default (printf `namespace=%q,pod=~"%s-proxy-[^-]+-[^-]+"` .Release.Namespace .Release.Name) }}
{{- range $scaled := $workers }}
{{- if and $keda.enabled .maxReplicas }}
{{- /* Every proxy reports the whole cluster's need, summed over the model's revisions. */}}
{{- $query := printf "max(disagg_wanted_workers{%s,model=%q,role=%q})" $matchers .modelName .role }}
{{- $others := 0 }}
{{- range $workers }}
  {{- if and (eq .modelName $scaled.modelName) (eq .role $scaled.role) (ne .pool $scaled.pool) }}
    {{- $others = add $others .replicas }}
  {{- end }}
{{- end }}
{{- if $others }}{{ $query = printf "clamp_min(%s - %d, 0)" $query $others }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "disagg.metadata" (list $ .name) }}
spec:
  scaleTargetRef: {name: {{ .name }}}
  minReplicaCount: {{ .replicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- with $keda.behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      {{- /* Missing data is an error, which holds the size. As a zero it would shrink the pool. */}}
      {{- $metadata := dict "serverAddress" $keda.serverAddress "query" $query "threshold" "1" "ignoreNullValues" "false" }}
      metadata:
        {{- mergeOverwrite $metadata $keda.metadata | toYaml | nindent 8 }}
      {{- with $keda.authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
