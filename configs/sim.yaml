# Four simulated workers, which need no model and no network:
#   disagg-server up -c configs/sim.yaml
port: 8000
engine: sim
sim:
  prefill_tokens_per_second: 20000
  decode_tokens_per_second: 100

context_servers:
  num_instances: 2

generation_servers:
  num_instances: 2

proxy:
  local_prefill: auto  # the recommended routing: see docs/reference/routing.md
