{{/* A JSON list with the settings of each pool's workers in each role: one for each Deployment. */}}
{{- define "disagg.workers" -}}
{{- $all := list }}
{{- $shared := .Values.workers }}
{{- range $name, $pool := .Values.pools | default (dict "default" dict) }}
  {{- range $role := list "context" "generation" }}
    {{- $levels := list
      (dict "drainSeconds" (ternary 60 180 (eq $role "context")))
      (omit $shared "context" "generation") (get $shared $role | default dict)
      (omit $pool "context" "generation") (get $pool $role | default dict) }}
    {{- $one := include "disagg.merge" $levels | fromJson }}
    {{- $service := printf "%s-%s" $.Release.Name $role }}
    {{- $needsNoGpu := has $one.engine (list "cpu" "sim") }}
    {{- $facts := dict
      "pool" $name "role" $role "service" $service
      "name" (ternary $service (printf "%s-%s" $service $name) (eq $name "default"))
      "where" (ternary "workers" (printf "pools.%s" $name) (empty $.Values.pools))
      "modelName" (coalesce $one.servedModelName $one.model "HuggingFaceTB/SmolLM2-135M-Instruct")
      "image" ($one.image | default (ternary (include "disagg.image" $) "" $needsNoGpu))
      "gpus" (dig "gpus" (ternary 0 1 $needsNoGpu) $one) }}
    {{- range $key, $value := $facts }}{{ $_ := set $one $key $value }}{{ end }}
    {{- $all = append $all $one }}
  {{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{/* The proxy's `kv_connector` for these workers. */}}
{{- define "disagg.kvConnector" -}}
{{- $name := dig "kvTransferConfig" "kv_connector" "NixlConnector" . }}
{{- if or (ne .engine "vllm") (hasPrefix "Nixl" $name) (eq $name "MultiConnector") }}nixl
{{- else if eq $name "MooncakeConnector" }}mooncake
{{- else }}shared_store
{{- end }}
{{- end }}
