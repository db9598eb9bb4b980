{{- $name := printf "%s-proxy" .Release.Name }}
{{- $port := .Values.proxy.service.port }}
{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "disagg.metadata" (list $ $name) }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - secretName: {{ quote .tlsSecretName }}
      hosts: {{ toJson .hosts }}
  {{- end }}
  rules:
    {{- range .hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: {{ $.Values.proxy.config.proxy.root_path | default "/" | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {number: {{ $port }}}}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "disagg.metadata" (list $ $name) }}
spec:
  parentRefs:
    {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: {{ $.Values.proxy.config.proxy.root_path | default "/" | quote }}}
      backendRefs:
        - {name: {{ $name }}, port: {{ $port }}}
      {{- with .timeouts }}
      timeouts:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
