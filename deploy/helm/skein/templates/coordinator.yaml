{{- $name := include "skein.name" . }}
{{- $this := dict "root" . "pod" .Values.coordinator "keys" (list "api-keys" "admin-key" "cluster-token") "cache" .Values.model.cache }}
{{- $states := .Values.states }}
{{- $isOnVolume := eq $states.store "volume" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "skein.labels" . | nindent 4 }}
spec:
  replicas: 1
  # A second coordinator would never be ready while the first has the workers.
  strategy:
    type: Recreate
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
      containers:
        - name: coordinator
          image: {{ include "skein.image" . | quote }}
          {{- include "skein.container" $this | nindent 10 }}
          args:
            - serve
            - "--listen={{ .Values.listenAddress }}:7450"
            - {{ printf "--model=%s" .Values.model.name | quote }}
            - {{ printf "--state-store=%s" ($isOnVolume | ternary "/var/lib/skein/states" $states.s3.url) | quote }}
            - --drain-timeout={{ int .Values.timeouts.drainSeconds }}
            - --pipeline-timeout={{ int .Values.timeouts.pipelineSeconds }}
            {{- include "skein.args" $this | nindent 12 }}
          env:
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
  accessModes: [ReadWriteOnce]
  {{- with $states.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $states.volume.size }}
{{- end }}
