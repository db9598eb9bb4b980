# scripts/make-kustomize writes this file from the Helm chart. Patch it in an overlay.
apiVersion: v1
kind: Service
metadata:
  name: disagg-generation
  labels:
    app.kubernetes.io/name: disagg-generation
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
  labels:
    app.kubernetes.io/name: disagg-generation
spec:
  replicas: 1
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 5  # for the proxies to probe a new pod before an old one goes
  selector:
    matchLabels: {app.kubernetes.io/name: disagg-generation}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: disagg-generation
        disagg-server/service: disagg-generation
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 190  # more than the preStop sleep
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      volumes:
      - emptyDir: {}
        name: models
      - emptyDir: {}
        name: tmp
      containers:
        - name: worker
          image: disagg-server
          args:
            - "serve"
            - "--host=$(POD_IP)"
            - "--port=8001"
            - "--server_role=generation"
          ports:
            - containerPort: 8001
              name: http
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
          env:
          - name: DISAGG_INTERNAL_REQUEST_AUTH_KEY
            valueFrom:
              secretKeyRef:
                key: handoff-key
                name: disagg
          - name: POD_IP
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: "1"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
          - mountPath: /var/cache/huggingface
            name: models
          - mountPath: /tmp
            name: tmp
