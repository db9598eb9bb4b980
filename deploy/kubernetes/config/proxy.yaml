# The proxies' config. The hand-off key comes from the environment.
hostname: 0.0.0.0
port: 8000

context_servers:
  router: kv_cache_aware

generation_servers:
  router: load_balancing

proxy:
  replicas: 2  # as in the Deployment
  shutdown_grace: 10  # for every node to stop sending to this pod
  drain_timeout: 180  # as long as request_timeout, so that no request is cut
  kubernetes:
    context_service: disagg-context
    generation_service: disagg-generation
    port_name: http
