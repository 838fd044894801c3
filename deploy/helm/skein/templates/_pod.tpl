{{/* What the pods of coordinator and workers share. Each takes "root", and "pod" for the coordinator's or a pool's values. */}}

{{- define "skein.podSpec" -}}
{{- $values := .root.Values -}}
{{- $security := dict "runAsNonRoot" true "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.timeouts.drainSeconds 15 }}
securityContext: {{- mergeOverwrite $security .pod.podSecurityContext | toYaml | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{- with get $.pod $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Probes are plain HTTP on a port of their own, since a kubelet has neither a key nor a client certificate. */}}
{{- define "skein.container" -}}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
command: [skein]
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml .pod.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
startupProbe:
  httpGet: { path: /livez, port: monitor }
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: { path: /livez, port: monitor }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}

{{/* As variables, these also reach `kubectl exec … skein status`. */}}
{{- define "skein.env" -}}
{{- $values := .root.Values -}}
- name: POD_NAME
  valueFrom:
    fieldRef: { fieldPath: metadata.name }
- { name: XDG_CACHE_HOME, value: /var/cache/skein }
- { name: SKEIN_CLUSTER_TOKEN, value: "@/etc/skein/keys/cluster-token" }
{{- if $values.tls.enabled }}
- { name: SKEIN_TLS_CA, value: /etc/skein/tls/ca.crt }
- { name: SKEIN_TLS_CERT, value: /etc/skein/tls/tls.crt }
- { name: SKEIN_TLS_KEY, value: /etc/skein/tls/tls.key }
- { name: SKEIN_TLS_NAME, value: {{ include "skein.host" .root }} }
- { name: SKEIN_TLS_MUTUAL, value: {{ quote $values.tls.mutual }} }
{{- end }}
{{- with $values.traces.endpoint }}
- { name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }} }
- { name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio }
- { name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $values.traces.sampleRatio }} }
- { name: OTEL_RESOURCE_ATTRIBUTES, value: "k8s.namespace.name={{ $.root.Release.Namespace }},k8s.pod.name=$(POD_NAME)" }
{{- end }}
{{- with .pod.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "skein.args" -}}
- "--monitor-listen={{ .root.Values.listenAddress }}:7452"
- --log={{ .root.Values.logs.level }}
- --log-format={{ .root.Values.logs.format }}
{{- include "skein.flags" .pod.settings }}
{{- end -}}

{{/* The keys are mounted as a folder, since a kubelet never updates a subPath. */}}
{{- define "skein.volumeMounts" -}}
- { name: keys, mountPath: /etc/skein/keys, readOnly: true }
- { name: cache, mountPath: /var/cache/skein }
- { name: tmp, mountPath: /tmp }
{{- if .root.Values.tls.enabled }}
- { name: tls, mountPath: /etc/skein/tls, readOnly: true }
{{- end }}
{{- end -}}

{{/* Also takes "keys", those that the pod may see, and "cache", a volume source. */}}
{{- define "skein.volumes" -}}
- name: keys
  secret:
    secretName: {{ include "skein.keys" .root }}
    defaultMode: 288 # 0440
    items:
      {{- range .keys }}
      - { key: {{ . }}, path: {{ . }} }
      {{- end }}
- name: cache
  {{- .cache | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
- name: tmp
  emptyDir: {}
{{- if .root.Values.tls.enabled }}
- name: tls
  secret:
    secretName: {{ .root.Values.tls.existingSecret | default (printf "%s-tls" (include "skein.name" .root)) }}
    defaultMode: 288 # 0440
{{- end }}
{{- end -}}
