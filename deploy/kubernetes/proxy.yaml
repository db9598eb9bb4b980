# scripts/make-kustomize writes this file from the Helm chart. Patch it in an overlay.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
spec:
  selector: {app.kubernetes.io/name: disagg-proxy}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-proxy
  labels:
    app.kubernetes.io/name: disagg-proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-proxy}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: disagg-proxy
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
    spec:
      serviceAccountName: disagg-proxy
      # More than shutdown_grace plus drain_timeout.
      terminationGracePeriodSeconds: 195
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: disagg-proxy}
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      volumes:
      - configMap:
          name: disagg-proxy
        name: config
      - emptyDir: {}
        name: models
      - emptyDir: {}
        name: tmp
      containers:
        - name: proxy
          image: disagg-server
          args: [disaggregated, -c, /etc/disagg-server/proxy.yaml]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 2
          # Not /health, which fails for want of workers: a restart would not bring them back.
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          env:
          - name: DISAGG_INTERNAL_REQUEST_AUTH_KEY
            valueFrom:
              secretKeyRef:
                key: handoff-key
                name: disagg
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
          - mountPath: /etc/disagg-server
            name: config
            readOnly: true
          - mountPath: /var/cache/huggingface
            name: models
          - mountPath: /tmp
            name: tmp
