# kubectl apply -k deploy/kubernetes. See docs/guides/deploy.md for the Secret that comes first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: disagg
resources:
  - namespace.yaml
  - rbac.yaml
  - proxy.yaml
  - context.yaml
  - generation.yaml
# Its name ends in a hash, so a change to the file rolls the proxies.
configMapGenerator:
  - name: disagg-proxy
    files:
      - proxy.yaml=config/proxy.yaml
images:
  - name: disagg-server
    newName: disagg-server  # where you pushed the Dockerfile's image
    newTag: local
