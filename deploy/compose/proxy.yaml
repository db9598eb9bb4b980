# Both proxies of docker-compose.yml. The hand-off key and the store's password come from the environment.
hostname: 0.0.0.0
port: 8000

context_servers:
  urls:
    - context:8000

generation_servers:
  urls:
    - generation:8000

proxy:
  local_prefill: auto
  shared_state: redis://:${STORE_PASSWORD}@store:6379
  replicas: 2  # for a proxy that starts while the store is away
  server_start_timeout: 1800  # the workers may have a model to download
  shutdown_grace: 5  # HAProxy needs two failed checks, a second apart
  drain_timeout: 180  # as long as request_timeout, so that no request is cut
