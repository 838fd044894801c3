{{- $name := include "skein.name" . }}
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "skein.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "skein.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - { name: api, port: {{ int .Values.service.port }}, targetPort: api }
{{- range $component := list "coordinator" "worker" }}
---
# For Prometheus, and for workers, which must find a coordinator that is not ready until they have joined it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "skein.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "skein.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  ports:
    {{- if eq $component "coordinator" }}
    - { name: api, port: 7450, targetPort: api }
    {{- end }}
    - { name: monitor, port: 7452, targetPort: monitor }
{{- end }}
