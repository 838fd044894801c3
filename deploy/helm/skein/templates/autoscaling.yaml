{{- /* Running requests count too: a pool that followed the queue alone would shrink as soon as it had caught up.
Only the leading coordinator counts them, so their sum over all is the pool's. */}}
{{- $name := include "skein.name" . }}
{{- range $poolName, $pool := include "skein.pools" . | fromJson }}
{{- $scaling := $pool.autoscaling }}
{{- if ne $scaling.mode "none" }}
{{- /* With too few workers for a pipeline, no request arrives, and so nothing would scale the pool up again. */}}
{{- $fewest := max $scaling.minReplicas (get $.Values.coordinator.settings "stages" | default 1) }}
{{- range $.Values.extraModels }}
{{- $fewest = max $fewest (.stages | default 1) }}
{{- end }}
{{- if gt $fewest (int $scaling.maxReplicas) }}
{{- fail (printf "pools.%s.autoscaling: minReplicas or the number of stages is more than maxReplicas" $poolName) }}
{{- end }}
{{- /* One pod at a time, so that the streams of each have somewhere to go. */}}
{{- $step := dict "type" "Pods" "value" 1 "periodSeconds" (min 1800 $.Values.timeouts.drainSeconds) }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" (int $scaling.scaleDownSeconds) "policies" (list $step)) }}
---
apiVersion: {{ eq $scaling.mode "hpa" | ternary "autoscaling/v2" "keda.sh/v1alpha1" }}
kind: {{ eq $scaling.mode "hpa" | ternary "HorizontalPodAutoscaler" "ScaledObject" }}
metadata:
  name: {{ $name }}-{{ $poolName }}
  labels: {{- include "skein.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker-{{ $poolName }} }
  {{- if eq $scaling.mode "hpa" }}
  minReplicas: {{ $fewest }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- toYaml $behavior | nindent 4 }}
  metrics:
    - type: Object
      object:
        describedObject: { apiVersion: v1, kind: Service, name: {{ $name }}-coordinator }
        metric: { name: skein_open_requests }
        target: { type: AverageValue, averageValue: {{ int $scaling.requestsPerWorker | quote }} }
  {{- else }}
  minReplicaCount: {{ $fewest }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required (printf "pools.%s.autoscaling: keda needs a prometheusAddress" $poolName) $scaling.prometheusAddress | quote }}
        query: {{ printf "sum(skein_open_requests{%s})" (include "skein.series" $) | quote }}
        threshold: {{ int $scaling.requestsPerWorker | quote }}
        # A failed scrape is no reason to shrink.
        ignoreNullValues: "false"
  {{- end }}
{{- end }}
{{- end }}
