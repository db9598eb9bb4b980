{{- $name := printf "%s-proxy" .Release.Name -}}
apiVersion: v1
kind: ServiceAccount
{{ include "disagg.metadata" (list . $name) }}
---
# All that the proxy asks of the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "disagg.metadata" (list . $name) }}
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
{{ include "disagg.metadata" (list . $name) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
