# Two tenants, each with two context workers and one generation worker. See routing_policy.py.
context_servers:
  urls: [localhost:8001, localhost:8002, localhost:8003, localhost:8004]
  router:
    type: routing_policy:LeastPrefill
    args: {tokens_per_request: 1000}
    filters:
      - &tenants
        type: routing_policy:TenantWorkers
        args:
          tenants:
            red: ["http://localhost:8001", "http://localhost:8002", "http://localhost:8005"]
            blue: ["http://localhost:8003", "http://localhost:8004", "http://localhost:8006"]
generation_servers:
  urls: [localhost:8005, localhost:8006]
  router:
    type: load_balancing
    filters: [*tenants]
