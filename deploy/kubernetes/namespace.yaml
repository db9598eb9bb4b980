apiVersion: v1
kind: Namespace
metadata:
  name: disagg
  labels:
    pod-security.kubernetes.io/enforce: restricted
