# TensorRT-LLM with both legs at once. Its workers need the Python transceiver: see docs/engines.md.
#   disagg-server disaggregated -c configs/trtllm-generation-first.yaml
hostname: localhost
port: 8000
schedule_style: generation_first

context_servers:
  urls:
    - localhost:8001

generation_servers:
  urls:
    - localhost:8003

proxy:
  local_prefill: auto  # the recommended routing: see docs/reference/routing.md
  dialect: trtllm
  server_start_timeout: 900
