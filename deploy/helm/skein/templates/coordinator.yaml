{{- $name := include "skein.name" . }}
{{- $this := dict "root" . "pod" .Values.coordinator "keys" (list "api-keys" "admin-key" "cluster-token") "cache" .Values.model.cache }}
{{- $states := .Values.states }}
{{- $isOnVolume := eq $states.store "volume" }}
{{- $accessMode := $states.volume.accessMode | default "ReadWriteOnce" }}
{{- $replicas := .Values.coordinator.replicas | default 1 | int }}
{{- $isPool := gt $replicas 1 }}
{{- if and $isPool $isOnVolume (ne $accessMode "ReadWriteMany") }}
{{- fail "coordinator.replicas: several coordinators must share their store, so set states.store to s3, or states.volume.accessMode to ReadWriteMany" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- /* A lone coordinator keeps its workers from a pool's, so a rolling update between the two would never end. With
  another name, Helm replaces the Deployment instead. */}}
  name: {{ $name }}-coordinator{{ if $isPool }}s{{ end }}
  labels: {{- include "skein.labels" . | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  {{- if $isPool }}
  # An old pod stops only when a new one has joined the pool, and load balancers have had time to find it.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  minReadySeconds: 5
  {{- else }}
  # A second coordinator would never be ready while the first has the workers.
  strategy:
    type: Recreate
  {{- end }}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{- include "skein.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels: {{- include "skein.selector" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
        {{- with .Values.coordinator.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{- toYaml .Values.coordinator.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "skein.podSpec" $this | nindent 6 }}
      {{- if and $isPool (not .Values.coordinator.topologySpreadConstraints) }}
      topologySpreadConstraints: {{- include "skein.spreading" . | trim | nindent 8 }}
      {{- end }}
      containers:
        - name: coordinator
          image: {{ include "skein.image" . | quote }}
          {{- include "skein.container" $this | nindent 10 }}
          args:
            - serve
            - "--listen={{ .Values.listenAddress }}:7450"
            {{- if $isPool }}
            - --pool={{ $name }}.{{ .Release.Namespace }}
            - "--advertise={{ eq .Values.listenAddress "[::]" | ternary "[$(POD_IP)]" "$(POD_IP)" }}:7450"
            {{- end }}
            {{- include "skein.models" . | nindent 12 }}
            - {{ printf "--state-store=%s" ($isOnVolume | ternary "/var/lib/skein/states" $states.s3.url) | quote }}
            - --drain-timeout={{ int .Values.timeouts.drainSeconds }}
            - --pipeline-timeout={{ int .Values.timeouts.pipelineSeconds }}
            {{- include "skein.args" $this | nindent 12 }}
          env:
            {{- if $isPool }}
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            {{- end }}
            - { name: SKEIN_API_KEY, value: "@/etc/skein/keys/api-keys" }
            - { name: SKEIN_ADMIN_KEY, value: "@/etc/skein/keys/admin-key" }
            - { name: HF_HOME, value: /var/cache/skein/huggingface }
            {{- with .Values.model.tokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: HF_TOKEN }
            {{- end }}
            {{- if not $isOnVolume }}
            {{- with $states.s3.region }}
            - { name: AWS_REGION, value: {{ quote . }} }
            {{- end }}
            {{- with $states.s3.endpoint }}
            - { name: AWS_ENDPOINT, value: {{ quote . }} }
            - { name: AWS_ALLOW_HTTP, value: {{ hasPrefix "http://" . | quote }} }
            {{- end }}
            {{- end }}
            {{- include "skein.env" $this | nindent 12 }}
          {{- if and (not $isOnVolume) $states.s3.existingSecret }}
          envFrom:
            - secretRef: { name: {{ quote $states.s3.existingSecret }} }
          {{- end }}
          ports:
            - { name: api, containerPort: 7450 }
            - { name: monitor, containerPort: 7452 }
          # Once it has been ready, it stays in its Service for as long as requests would wait for a pipeline.
          readinessProbe:
            httpGet: { path: /readyz, port: monitor }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.timeouts.pipelineSeconds 2 | add1 }}
          volumeMounts:
            {{- include "skein.volumeMounts" $this | nindent 12 }}
            {{- if $isOnVolume }}
            - { name: states, mountPath: /var/lib/skein }
            {{- end }}
            {{- if .Values.model.volume }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
      volumes:
        {{- include "skein.volumes" $this | nindent 8 }}
        {{- if $isOnVolume }}
        - name: states
          persistentVolumeClaim:
            claimName: {{ $states.volume.existingClaim | default (printf "%s-states" $name) }}
        {{- end }}
        {{- with .Values.model.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
{{- if and $isPool .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-coordinators
  labels: {{- include "skein.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "skein.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "skein.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
automountServiceAccountToken: false
{{- if and $isOnVolume (not $states.volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-states
  labels: {{- include "skein.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $accessMode }}]
  {{- with $states.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $states.volume.size }}
{{- end }}
