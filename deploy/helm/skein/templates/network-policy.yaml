{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "skein.name" . }}
  labels: {{- include "skein.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "skein.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 7450 }, { port: 7451 }]
      from:
        - podSelector:
            matchLabels: {{- include "skein.selector" . | nindent 14 }}
    {{- range $port, $peers := dict "7450" .Values.networkPolicy.clients "7452" .Values.networkPolicy.monitors }}
    - ports: [{ port: {{ $port }} }]
      {{- with $peers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
