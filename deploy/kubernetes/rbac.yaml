# scripts/make-kustomize writes this file from the Helm chart. Patch it in an overlay.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
---
# All that the proxy asks of the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # For the label that gives a worker's revision.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: disagg-proxy
subjects:
  - kind: ServiceAccount
    name: disagg-proxy
