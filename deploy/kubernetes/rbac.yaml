# All that the proxy asks of the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: disagg-proxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: disagg-proxy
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
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: disagg-proxy
subjects:
  - kind: ServiceAccount
    name: disagg-proxy
