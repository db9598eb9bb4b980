# Every option of the chart, to copy parts from. Replace the images' tags and the addresses.
image: {repository: registry.example.com/disagg-server, tag: "1"}
imagePullSecrets: [{name: registry}]
secret:
  entries: [api-keys, admin-key, monitor-key, hf-token]

proxy:
  replicas: 3
  config:
    proxy:
      model_aliases: {gpt-4o: qwen}
      revision_weights: {v1: 9, v2: 1}
      models:
        qwen: {tokenizer: Qwen/Qwen3-32B}  # for KV events to be of use
      tenants:
        search: {api_keys: ["${SEARCH_KEY}"], tokens_per_minute: 2000000}
  env:
    - name: SEARCH_KEY
      valueFrom:
        secretKeyRef: {name: tenants, key: search}
  service: {type: LoadBalancer, port: 80}
  disruptionBudget: {minAvailable: 2}

workers:
  disruptionBudget: {maxUnavailable: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}

pools:
  qwen:
    engine: vllm
    image: vllm/vllm-openai:v0.32.0
    model: Qwen/Qwen3-32B
    servedModelName: qwen
    revision: v1
    args: [--max-model-len, 32768]
    context: {gpus: 2, replicas: 2, maxReplicas: 8, kvEvents: true}
    generation: {gpus: 4, maxReplicas: 4}
  qwen-canary:
    engine: vllm
    image: vllm/vllm-openai:v0.36.0
    model: Qwen/Qwen3-32B
    servedModelName: qwen
    revision: v2
    gpus: 2
  mistral:
    engine: vllm
    image: vllm/vllm-openai:v0.36.0
    model: mistralai/Mistral-7B-Instruct-v0.3
    kvTransferConfig: {kv_connector: MooncakeConnector}
  deepseek:
    engine: sglang
    image: lmsysorg/sglang:v1.0.1
    model: deepseek-ai/DeepSeek-V2-Lite
    gpus: 2
    kvEvents: true
    # KV cache goes over RDMA, which needs the device and locked memory.
    resources:
      limits: {rdma/ib: 1}
    securityContext:
      capabilities: {add: [IPC_LOCK]}
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  llama:
    engine: trtllm
    image: tensorrt_llm/release:latest
    model: /weights/llama-70b
    servedModelName: llama
    gpus: 4
    config: {max_batch_size: 128}
    startupSeconds: 3600
    volumes:
      - {name: weights, persistentVolumeClaim: {claimName: weights}}
    volumeMounts:
      - {name: weights, mountPath: /weights, readOnly: true}
  small:
    engine: torch
    image: registry.example.com/disagg-server:1-torch
    model: Qwen/Qwen3-8B
    volumes:  # keeps the download between pods
      - {name: models, persistentVolumeClaim: {claimName: hub-cache}}
  simulated:
    engine: sim
    model: simulated
    config:
      sim: {decode_tokens_per_second: 200}

valkey:
  enabled: true
serviceMonitor:
  enabled: true
  labels: {release: prometheus}
ingress:
  enabled: true
  className: nginx
  hosts: [llm.example.com]
  tlsSecretName: llm-tls
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 64m
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "190"
httpRoute:
  enabled: true
  parentRefs: [{name: gateway, namespace: gateways}]
  hostnames: [llm.example.com]
keda:
  enabled: true
  serverAddress: http://prometheus-operated.monitoring:9090
  metadata: {authModes: bearer}
  authenticationRef: {name: prometheus}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}
