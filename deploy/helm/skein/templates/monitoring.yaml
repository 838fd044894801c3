{{- $name := include "skein.name" . }}
{{- $labels := merge (include "skein.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  # Coordinator and workers are one job, named after the release.
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels: {{- include "skein.selector" . | nindent 6 }}
  endpoints:
    - port: monitor
      interval: {{ .Values.monitoring.interval }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job!=""` (include "skein.series" .) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  skein.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
