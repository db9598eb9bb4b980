# scripts/make-kustomize writes this file from the Helm chart. Patch it in an overlay.
hostname: 0.0.0.0
port: 8000
proxy:
  drain_timeout: 180
  kubernetes:
    context_service: disagg-context
    generation_service: disagg-generation
    port_name: http
  local_prefill: auto
  replicas: 2
  shutdown_grace: 10
