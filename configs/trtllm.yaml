# The proxy in front of TensorRT-LLM workers that are already running:
#   disagg-server disaggregated -c configs/trtllm.yaml
hostname: localhost
port: 8000

# To sign hand-offs, give the workers the same key.
# internal_request_auth_key: ${HANDOFF_KEY}

context_servers:
  urls:
    - localhost:8001
    - localhost:8002

generation_servers:
  urls:
    - localhost:8003

proxy:
  local_prefill: auto  # the recommended routing: see docs/reference/routing.md
  # Large models take minutes to load.
  server_start_timeout: 900
