{{/*
How each engine is started: the settings that a pool's own are merged over. Each template takes
the root and one item of "disagg.workers". docs/engines.md gives the reasons for the flags.
*/}}

{{- define "disagg.engine" -}}
{{- $engine := (last .).engine }}
{{- include (printf "disagg.engine.%s" (ternary "ours" $engine (has $engine (list "cpu" "sim" "torch")))) . }}
{{- end }}

{{- define "disagg.engine.ours" -}}
{{- $ := first . }}
{{- with last . }}
args:
  - serve
  {{- with .model }}
  - {{ quote . }}
  {{- end }}
  - --host=$(POD_IP)
  - --port=8001
  - --server_role={{ .role }}
  {{- if ne .engine "cpu" }}
  - --engine={{ .engine }}
  {{- end }}
  {{- with .servedModelName }}
  - {{ printf "--served_model_name=%s" . | quote }}
  {{- end }}
  {{- if .config }}
  - --config=/etc/worker/config.yaml
  {{- end }}
env:
  {{- include "disagg.secretVariable" (list $ "DISAGG_INTERNAL_REQUEST_AUTH_KEY" "handoff-key") | nindent 2 }}
  {{- include "disagg.podAddress" "POD_IP" | nindent 2 }}
{{- end }}
{{- end }}

{{- define "disagg.engine.trtllm" -}}
{{- $ := first . }}
{{- with last . }}
{{- /* It reads the key only from its file. The image also sets its library path only in bash. */}}
command:
  - bash
  - -ec
  - |
    cat /etc/worker/config.yaml > /tmp/worker.yaml
    {{- if .checkSignatures }}
    printf '\ninternal_request_auth_key: |-\n  %s\n' "$HANDOFF_KEY" >> /tmp/worker.yaml
    {{- end }}
    exec trtllm-serve "$@"
  - bash
args:
  - {{ quote .model }}
  - --host=0.0.0.0
  - --port=8001
  - --tp_size={{ include "disagg.tensorParallelSize" . }}
  - --extra_llm_api_options=/tmp/worker.yaml
  {{- /* Left to itself, it names a folder's model after the last part of the path. */}}
  {{- if or .servedModelName (hasPrefix "/" .model) }}
  - {{ printf "--served_model_name=%s" .modelName | quote }}
  {{- end }}
config:
  cache_transceiver_config: {backend: DEFAULT, kv_transfer_timeout_ms: 60000}
  {{- if eq .role "context" }}
  disable_overlap_scheduler: true
  {{- end }}
env:
  {{- include "disagg.secretVariable" (list $ "HANDOFF_KEY" "handoff-key") | nindent 2 }}
{{- end }}
{{- end }}

{{- define "disagg.engine.vllm" -}}
{{- with last . }}
{{- $connector := include "disagg.kvConnector" . }}
{{- $transfer := dict "kv_connector" "NixlConnector" "kv_role" (ternary "kv_producer" "kv_consumer" (eq .role "context")) }}
command: [vllm, serve]
args:
  - {{ quote .model }}
  - --host=0.0.0.0
  - --port=8001
  - {{ printf "--served-model-name=%s" .modelName | quote }}
  - --tensor-parallel-size={{ include "disagg.tensorParallelSize" . }}
  - --enable-prompt-tokens-details
  - {{ mergeOverwrite $transfer (.kvTransferConfig | default dict) | toJson | printf "--kv-transfer-config=%s" | quote }}
  {{- if .kvEvents }}
  - '--kv-events-config={"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  {{- end }}
ports:
  {{- if eq $connector "nixl" }}
  - {name: side-channel, containerPort: 5600}
  {{- else if and (eq $connector "mooncake") (eq .role "context") }}
  - {name: bootstrap, containerPort: 8998}
  {{- end }}
  {{- include "disagg.kvEventPorts" . | nindent 2 }}
env:
  {{- include "disagg.podAddress" "VLLM_HOST_IP" | nindent 2 }}
  {{- include "disagg.podAddress" "VLLM_NIXL_SIDE_CHANNEL_HOST" | nindent 2 }}
{{- end }}
{{- end }}

{{- define "disagg.engine.sglang" -}}
{{- with last . }}
command: [python3, -m, sglang.launch_server]
args:
  - {{ printf "--model-path=%s" .model | quote }}
  - --host=0.0.0.0
  - --port=8001
  - {{ printf "--served-model-name=%s" .modelName | quote }}
  - --tp-size={{ include "disagg.tensorParallelSize" . }}
  - --enable-cache-report
  {{- if eq .role "context" }}
  - --disaggregation-mode=prefill
  - --disaggregation-bootstrap-port=8998
  {{- else }}
  - --disaggregation-mode=decode
  {{- end }}
  {{- if .kvEvents }}
  - '--kv-events-config={"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
  {{- end }}
ports:
  {{- if eq .role "context" }}
  - {name: bootstrap, containerPort: 8998}
  {{- end }}
  {{- include "disagg.kvEventPorts" . | nindent 2 }}
env:
  {{- include "disagg.podAddress" "SGLANG_HOST_IP" | nindent 2 }}
probeSeconds: 25  # its /health waits up to 20 s for a busy scheduler
{{- end }}
{{- end }}

{{- define "disagg.cpuPod" -}}
{{ include "disagg.restricted" . }}
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {memory: 4Gi}
{{- end }}

{{/* The GPU engines' images run as root, and write all over their disk. */}}
{{- define "disagg.gpuPod" -}}
env:
  - {name: HF_HOME, value: /var/cache/huggingface}
podSecurityContext:
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
volumes:
  - {name: shm, emptyDir: {medium: Memory}}  # a container's own 64 MiB is too little for NCCL
volumeMounts:
  - {name: shm, mountPath: /dev/shm}
{{- end }}

{{- define "disagg.tensorParallelSize" -}}
{{ coalesce .tensorParallelSize .gpus 1 }}
{{- end }}

{{- define "disagg.podAddress" -}}
- name: {{ . }}
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}

{{- define "disagg.kvEventPorts" -}}
{{- if .kvEvents -}}
- {name: kv-events, containerPort: 5557}
- {name: kv-replay, containerPort: 5657}
{{- end }}
{{- end }}
