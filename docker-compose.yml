# HAProxy, two proxies with their store, and a worker in each role. See docs/guides/deploy.md.
#   export HANDOFF_KEY=$(openssl rand -hex 32)
#   docker compose up --build --wait                    # workers on the CPU
#   docker compose --profile trtllm up --build --wait   # TensorRT-LLM workers on two GPUs
name: disagg

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ours: &ours
  <<: *confined
  build: .
  init: true
  tmpfs: [/tmp]
  environment: &environment
    DISAGG_INTERNAL_REQUEST_AUTH_KEY: ${HANDOFF_KEY:?set it to a secret, which signs hand-offs}
    DISAGG_API_KEYS:  # these two are passed on if they are set
    HF_TOKEN:
  healthcheck:
    test:
      - CMD
      - python
      - -c
      # Not urllib, which would go through any HTTP proxy that Docker passes on.
      - >-
        import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000);
        c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 30m

x-proxy: &proxy
  <<: *ours
  command: [disaggregated, -c, /etc/disagg-server/proxy.yaml]
  environment:
    <<: *environment
    STORE_PASSWORD: &store-password ${STORE_PASSWORD:-${HANDOFF_KEY}}
  volumes: ["./deploy/compose/proxy.yaml:/etc/disagg-server/proxy.yaml:ro"]
  ulimits: {nofile: 65536}
  stop_grace_period: 190s  # more than shutdown_grace plus drain_timeout

x-cpu-worker: &cpu-worker
  <<: *ours
  profiles: ["", cpu]  # "" is the profile when none is named
  command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0]
  volumes: ["models:/var/cache/huggingface"]

x-trtllm-worker: &trtllm-worker
  profiles: [trtllm]
  image: ${TRTLLM_IMAGE:-tensorrt_llm/release}
  pull_policy: never  # pull NVIDIA's release image yourself, and name it in TRTLLM_IMAGE
  restart: unless-stopped
  command:
    - trtllm-serve
    - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --host=0.0.0.0
    - --port=8000
    - --extra_llm_api_options=/etc/trtllm.yaml
  environment: [HF_TOKEN]
  volumes: ["trtllm-models:/root/.cache/huggingface"]
  ipc: host
  ulimits: {memlock: -1, stack: 67108864}

services:
  balancer:
    <<: *confined
    image: haproxy:2.6-alpine
    command: [haproxy, -f, /usr/local/etc/haproxy/haproxy.cfg]
    volumes: ["./deploy/compose/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    stop_grace_period: 190s

  # The proxies serve without it, so they need not wait for it. It keeps nothing on disk.
  store:
    <<: *confined
    image: valkey/valkey:9.0-alpine
    user: "10001:10001"
    command:
      - valkey-server
      - --requirepass
      - *store-password
      - --save
      - ""
      - --maxmemory
      - 512mb
      - --maxmemory-policy
      - volatile-lru

  proxy-1: *proxy
  proxy-2: *proxy

  context: *cpu-worker
  generation: *cpu-worker

  # These answer to the CPU workers' names, so the proxies' config is the same.
  trtllm-context:
    <<: *trtllm-worker
    networks: {default: {aliases: [context]}}
    configs: [{source: trtllm-context, target: /etc/trtllm.yaml}]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${CONTEXT_GPU:-0}"], capabilities: [gpu]}]

  trtllm-generation:
    <<: *trtllm-worker
    networks: {default: {aliases: [generation]}}
    configs: [{source: trtllm-generation, target: /etc/trtllm.yaml}]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GENERATION_GPU:-1}"], capabilities: [gpu]}]

configs:
  trtllm-context:
    content: |
      internal_request_auth_key: "${HANDOFF_KEY}"
      cache_transceiver_config: {backend: DEFAULT, kv_transfer_timeout_ms: 60000}
      disable_overlap_scheduler: true
  trtllm-generation:
    content: |
      internal_request_auth_key: "${HANDOFF_KEY}"
      cache_transceiver_config: {backend: DEFAULT, kv_transfer_timeout_ms: 60000}

volumes:
  models:
  trtllm-models:
