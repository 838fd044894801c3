{{- $name := include "skein.name" . }}
{{- range $poolName, $pool := include "skein.pools" . | fromJson }}
{{- $this := dict "root" $ "pod" $pool "keys" (list "cluster-token") "cache" $pool.weightCache.volume }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-worker-{{ $poolName }}
  labels: {{- include "skein.labels" $ | nindent 4 }}
spec:
  {{- if eq $pool.autoscaling.mode "none" }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  # A surge pod would wait for ever for the card that the old pod holds.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  # A new worker is ready as a spare until it is given layers. This waits to see whether it is.
  minReadySeconds: {{ get $.Values.coordinator.settings "settle-time" | default 3 | float64 | ceil | add 5 }}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- include "skein.selector" $ | nindent 6 }}
      app.kubernetes.io/component: worker
      skein/pool: {{ quote $poolName }}
  template:
    metadata:
      labels: {{- include "skein.selector" $ | nindent 8 }}
        app.kubernetes.io/component: worker
        skein/pool: {{ quote $poolName }}
        {{- with $pool.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{- toYaml $pool.podAnnotations | nindent 8 }}
    spec:
      {{- include "skein.podSpec" $this | nindent 6 }}
      containers:
        - name: worker
          image: {{ $pool.image | default (print (include "skein.image" $) (eq $pool.backend "cuda" | ternary "-cuda" "")) | quote }}
          {{- include "skein.container" $this | nindent 10 }}
          args:
            - worker
            - --coordinator={{ $name }}-coordinator.{{ $.Release.Namespace }}.svc:7450
            - "--listen={{ $.Values.listenAddress }}:7451"
            - --worker-name=$(POD_NAME)
            - --backend={{ $pool.backend }}
            - --weight-cache=/var/cache/skein/weights
            - --weight-cache-bytes={{ $pool.weightCache.size }}
            {{- include "skein.args" $this | nindent 12 }}
          env: {{- include "skein.env" $this | nindent 12 }}
          ports:
            - { name: cluster, containerPort: 7451 }
            - { name: monitor, containerPort: 7452 }
          readinessProbe:
            httpGet: { path: /readyz, port: monitor }
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 1
          volumeMounts: {{- include "skein.volumeMounts" $this | nindent 12 }}
      volumes: {{- include "skein.volumes" $this | nindent 8 }}
{{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-workers
  labels: {{- include "skein.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "skein.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
{{- end }}
