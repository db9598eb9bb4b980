# The proxy in front of vLLM servers with NixlConnector or NixlPushConnector.
# docs/engines.md has their launch lines.
#   disagg-server disaggregated -c configs/vllm.yaml
hostname: localhost
port: 8000

context_servers:
  urls:
    - localhost:8100

generation_servers:
  urls:
    - localhost:8200

proxy:
  local_prefill: auto  # the recommended routing: see docs/reference/routing.md
  dialect: vllm
  # As kv_connector_extra_config.kv_lease_duration on the prefill servers.
  kv_lease_duration: 30
  server_start_timeout: 900
