{{- /* Makes no object. It refuses the wrong values that values.schema.json cannot describe. */}}
{{- $entries := .Values.secret.entries }}
{{- $config := .Values.proxy.config }}
{{- $settings := $config.proxy }}
{{- $workers := include "disagg.workers" . | fromJsonArray }}

{{- /* A release's name may have dots and start with a digit, but a Service's may not. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- fail (printf "The release's name %s starts each Service's name, so it must start with a letter and have no dots." .Release.Name) }}
{{- end }}

{{- /* The proxy takes an unknown top-level key for a worker's, and would start without the setting. */}}
{{- $topLevel := list "hostname" "port" "proxy" "num_workers" "max_retries" "node_id" "schedule_style" "router" }}
{{- $topLevel = concat $topLevel (list "allow_request_chat_template" "server_keep_alive_timeout" "internal_request_auth_key" "bounded_replay_on_generation") }}
{{- $topLevel = concat $topLevel (list "conditional_disagg_config" "disagg_cluster" "disagg_coordinator_url" "otlp_config" "output_length_prediction") }}
{{- $topLevel = concat $topLevel (list "perf_metrics_max_requests" "perf_metrics_output_dir" "return_perf_metrics") }}
{{- $topLevel = concat $topLevel (list "conversation_affinity_header_for_subagents" "subagent_affinity_scope") }}
{{- $strays := list }}
{{- range $key, $_ := $config }}
  {{- if not (or (has $key $topLevel) (regexMatch "^(context|ctx|prefill|generation|gen|decode)_(servers|strip_message_history|tokids_.*)$" $key)) }}
    {{- $strays = append $strays $key }}
  {{- end }}
{{- end }}
{{- if $strays }}
  {{- fail (printf "proxy.config has keys that do not belong at its top level: %s. Most of the proxy's settings go under proxy.config.proxy, and those of a role's workers under its context_servers or generation_servers." (join ", " $strays)) }}
{{- end }}

{{- /* Keys */}}
{{- $keys := dict "internal_request_auth_key" $config.internal_request_auth_key }}
{{- range list "api_keys" "admin_key" "monitor_key" "gateway_key" "worker_api_key" "record_salt" }}
  {{- $_ := set $keys (printf "proxy.%s" .) (get $settings .) }}
{{- end }}
{{- range $name, $tenant := $settings.tenants }}
  {{- range list "api_keys" "cache_salt" }}
    {{- $_ := set $keys (printf "proxy.tenants.%s.%s" $name .) (get ($tenant | default dict) .) }}
  {{- end }}
{{- end }}
{{- if contains "@" (toString $settings.shared_state) }}
  {{- $_ := set $keys "proxy.shared_state" $settings.shared_state }}
{{- end }}
{{- range $path, $value := $keys }}
  {{- range compact (ternary $value (list $value) (kindIs "slice" $value)) }}
    {{- if not (contains "${" (toString .)) }}
      {{- fail (printf "proxy.config.%s would put a secret in a ConfigMap. Use secret.entries, or write ${NAME} and set that variable from a Secret in proxy.env or proxy.envFrom." $path) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $config.internal_request_auth_key }}
  {{- fail "proxy.config.internal_request_auth_key would differ from the workers' key. Remove it: both get the Secret's handoff-key." }}
{{- end }}
{{- if and $settings.api_keys (has "api-keys" $entries) }}
  {{- fail "proxy.config.proxy.api_keys would hide the Secret's api-keys. Keep one of them." }}
{{- end }}
{{- $closed := or (has "api-keys" $entries) $settings.api_keys $settings.tenants $settings.monitor_key }}
{{- if and .Values.serviceMonitor.enabled $closed (not (has "monitor-key" $entries)) (not .Values.serviceMonitor.endpoint.authorization) }}
  {{- fail "Prometheus would get 401, since the proxy has keys. Add monitor-key to the Secret and to secret.entries." }}
{{- end }}

{{- /* The proxy's config */}}
{{- $stores := compact (list .Values.valkey.enabled (has "shared-state" $entries) $settings.shared_state) }}
{{- if gt (len $stores) 1 }}
  {{- fail "The proxies have two stores. Keep one of valkey.enabled, shared-state in secret.entries, and proxy.config.proxy.shared_state." }}
{{- end }}
{{- if and $settings.rebalance (gt (int .Values.proxy.replicas) 1) (not $stores) }}
  {{- fail "With several proxies, rebalance needs a store to elect a leader. Set valkey.enabled." }}
{{- end }}
{{- $otherRouting := or $config.conditional_disagg_config $settings.overflow_prefills }}
{{- range list $config $config.context_servers $config.generation_servers }}
  {{- $router := get (. | default dict) "router" }}
  {{- if kindIs "map" $router }}{{ $router = $router.type }}{{ end }}
  {{- $otherRouting = or $otherRouting (and $router (ne $router "kv_cache_aware")) }}
{{- end }}
{{- if and $settings.local_prefill $otherRouting }}
  {{- fail "proxy.config chooses its own routing, but the chart's default is local_prefill: auto. Set proxy.config.proxy.local_prefill to null." }}
{{- end }}
{{- $revisions := list }}
{{- range $workers }}
  {{- $revisions = append $revisions (.revision | default "default") | uniq }}
{{- end }}
{{- range $name, $_ := $settings.revision_weights }}
  {{- if not (has $name $revisions) }}
    {{- fail (printf "proxy.config.proxy.revision_weights names %s, but the pools' revisions are: %s." $name (join ", " $revisions)) }}
  {{- end }}
{{- end }}

{{- /* Each pool */}}
{{- range $workers }}
  {{- if gt (len .name) 63 }}
    {{- fail (printf "The name %s is over 63 characters. Shorten the release's name or the pool's." .name) }}
  {{- end }}
  {{- if not .image }}
    {{- fail (printf "%s.image is not set. The engine %s needs an image of its own, with a tag." .where .engine) }}
  {{- end }}
  {{- if and (not .model) (has .engine (list "trtllm" "vllm" "sglang")) }}
    {{- fail (printf "%s.model is not set. The engine %s needs a Hub name or a folder." .where .engine) }}
  {{- end }}
  {{- $one := . }}
  {{- range $key, $engines := dict "config" (list "cpu" "sim" "torch" "trtllm") "kvTransferConfig" (list "vllm") "kvEvents" (list "vllm" "sglang") "tensorParallelSize" (list "trtllm" "vllm" "sglang") }}
    {{- if and (get $one $key) (not (has $one.engine $engines)) }}
      {{- fail (printf "%s has %s, which is only for %s. Its engine is %s." $one.where $key (join ", " $engines) $one.engine) }}
    {{- end }}
  {{- end }}
  {{- range .args }}
    {{- if regexMatch "^--?[A-Za-z][A-Za-z0-9._-]* " (toString .) }}
      {{- fail (printf "%s has %s and its value in one item of args, which the engine would read as one flag. Join them with =, or list them apart." $one.where (splitList " " . | first)) }}
    {{- end }}
  {{- end }}
  {{- if and .config .config.internal_request_auth_key }}
    {{- fail (printf "%s has internal_request_auth_key in its config. Remove it: workers get the Secret's handoff-key." .where) }}
  {{- end }}
  {{- if and (eq .engine "torch") (gt (int .gpus) 1) }}
    {{- fail (printf "%s has %v gpus, but the engine torch uses one." .where .gpus) }}
  {{- end }}
  {{- if and .gpus (gt (int .tensorParallelSize) (int .gpus)) }}
    {{- fail (printf "%s has a tensorParallelSize of %v, but only %v gpus." .where .tensorParallelSize .gpus) }}
  {{- end }}
  {{- if and .maxReplicas (not $.Values.keda.enabled) }}
    {{- fail (printf "%s has maxReplicas, which needs keda.enabled." .where) }}
  {{- end }}
  {{- if and .maxReplicas (or (lt (int .replicas) 1) (gt (int .replicas) (int .maxReplicas))) }}
    {{- fail (printf "%s scales its %s workers from %v replicas to %v. replicas must be from 1 to maxReplicas." .where .role .replicas .maxReplicas) }}
  {{- end }}
{{- end }}

{{- /* The pools of one model */}}
{{- $scaled := false }}
{{- range $a := $workers }}
  {{- $scaled = or $scaled $a.maxReplicas }}
  {{- range $b := $workers }}
    {{- if eq $a.modelName $b.modelName }}
      {{- $both := printf "The pools %s and %s serve %s" $a.pool $b.pool $a.modelName }}
      {{- if and (eq ($a.revision | default "default") ($b.revision | default "default")) (or (ne $a.engine $b.engine) (ne $a.model $b.model)) }}
        {{- fail (printf "%s with different engines or weights, so they cannot share KV cache. Give each its own revision." $both) }}
      {{- end }}
      {{- if and (eq $a.engine "vllm") (eq $b.engine "vllm") (ne (include "disagg.kvConnector" $a) (include "disagg.kvConnector" $b)) }}
        {{- fail (printf "The workers %s and %s have different kinds of kv_connector, but the proxy has one for all of %s." $a.name $b.name $a.modelName) }}
      {{- end }}
      {{- if and $a.maxReplicas $b.maxReplicas (eq $a.role $b.role) (ne $a.pool $b.pool) }}
        {{- fail (printf "%s, and each would be scaled to carry all its load. Give maxReplicas to one of them." $both) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.keda.enabled (not $scaled) }}
  {{- fail "keda.enabled has nothing to scale. Give maxReplicas to a pool, or to one of its roles." }}
{{- end }}
{{- if and .Values.keda.enabled (not .Values.keda.serverAddress) }}
  {{- fail "keda.serverAddress is not set. KEDA needs the URL of the Prometheus that scrapes the proxies." }}
{{- end }}
{{- $limit := dig "resources" "limits" "memory" "" .Values.valkey | toString }}
{{- if and .Values.valkey.enabled (regexMatch "^[0-9.]+(Ki|Mi|Gi|k|M|G)$" $limit) }}
  {{- $units := dict "kb" 1024 "mb" 1048576 "gb" 1073741824 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "k" 1e3 "M" 1e6 "G" 1e9 }}
  {{- $bytes := list }}
  {{- range list .Values.valkey.maxMemory $limit }}
    {{- $bytes = append $bytes (mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]+$" .))) }}
  {{- end }}
  {{- if ge (first $bytes) (last $bytes) }}
    {{- fail (printf "valkey.maxMemory is %s, so Valkey would be killed at its limit of %s before it evicts anything. Raise valkey.resources.limits.memory." .Values.valkey.maxMemory $limit) }}
  {{- end }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.hosts) }}
  {{- fail "ingress.hosts is empty. List the names that clients will use." }}
{{- end }}
{{- if and .Values.httpRoute.enabled (not .Values.httpRoute.parentRefs) }}
  {{- fail "httpRoute.parentRefs is empty. Name your Gateway, as in [{name: my-gateway}]." }}
{{- end }}
