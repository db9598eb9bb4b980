apiVersion: v1
kind: Service
metadata:
  name: disagg-proxy
spec:
  selector: {app.kubernetes.io/name: disagg-proxy}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-proxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: disagg-proxy}
      annotations:  # each pod has counters of its own, so never scrape through the Service
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      serviceAccountName: disagg-proxy
      terminationGracePeriodSeconds: 195  # more than shutdown_grace plus drain_timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: disagg-proxy}
      containers:
        - name: proxy
          image: disagg-server
          args: [disaggregated, -c, /etc/disagg-server/proxy.yaml]
          env:
            - name: DISAGG_INTERNAL_REQUEST_AUTH_KEY
              valueFrom:
                secretKeyRef: {name: disagg, key: handoff-key}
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
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}  # several times max_buffered_bytes
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/disagg-server, readOnly: true}
            - {name: models, mountPath: /var/cache/huggingface}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: disagg-proxy}}
        - {name: models, emptyDir: {}}  # for a router's tokenizer
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: disagg-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-proxy}
