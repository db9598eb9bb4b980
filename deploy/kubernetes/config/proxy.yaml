# scripts/make-kustomize writes this file from the Helm chart. Patch it in an overlay.
context_servers:
  router: kv_cache_aware
generation_servers:
  router: load_balancing
hostname: 0.0.0.0
port: 8000
proxy:
  drain_timeout: 180
  kubernetes:
    context_service: disagg-context
    generation_service: disagg-generation
    port_name: http
  replicas: 2
  shutdown_grace: 10
