# The proxy in front of TensorRT-LLM workers that are already running:
#   disagg-server disaggregated -c configs/trtllm.yaml
hostname: localhost
port: 8000

# To sign hand-offs, give the workers the same key.
# internal_request_auth_key: ${HANDOFF_KEY}

context_servers:
  router:
    type: load_balancing
    use_tokens: true
  urls:
    - localhost:8001
    - localhost:8002

generation_servers:
  router:
    type: load_balancing
  urls:
    - localhost:8003

proxy:
  # Large models take minutes to load.
  server_start_timeout: 900
