# The generation workers, on the CPU. For another engine, change the container and keep the rest.
apiVersion: v1
kind: Service
metadata:
  name: disagg-generation
spec:
  clusterIP: None  # the proxy picks a pod itself
  selector: {app.kubernetes.io/name: disagg-generation}
  ports:
    - {name: http, port: 8001, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: disagg-generation
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 5  # for the proxies to probe a new pod before an old one goes
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-generation}
  template:
    metadata:
      labels: {app.kubernetes.io/name: disagg-generation}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 190  # more than the preStop sleep
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: disagg-server
          args: [serve, --host=$(POD_IP), --port=8001, --server_role=generation]
          env:
            - name: DISAGG_INTERNAL_REQUEST_AUTH_KEY
              valueFrom:
                secretKeyRef: {name: disagg, key: handoff-key}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8001}
          # A terminating pod gets nothing new. This holds SIGTERM back while it finishes the rest.
          lifecycle:
            preStop:
              sleep: {seconds: 180}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900  # it may have a model to download
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/cache/huggingface}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
