# The proxy in front of SGLang prefill and decode servers. docs/engines.md has their launch lines.
#   disagg-server disaggregated -c configs/sglang.yaml
hostname: localhost
port: 8000

context_servers:
  urls:
    # Decode servers are sent this host too, so it must be one that they can reach.
    - 127.0.0.1:30000

generation_servers:
  urls:
    - 127.0.0.1:30001

proxy:
  local_prefill: auto  # the recommended routing: see docs/reference/routing.md
  dialect: sglang
  server_start_timeout: 900
