{{- $name := include "skein.name" . }}
{{- if not .Values.keys.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "skein.keys" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "skein.keys" . }}
  labels: {{- include "skein.labels" . | nindent 4 }}
  annotations:
    # Saved states belong to the key that made them, and outlive the release.
    helm.sh/resource-policy: keep
data:
  {{- range list "api-keys" "admin-key" "cluster-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-tls
  labels: {{- include "skein.labels" . | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace (printf "%s-tls" $name)).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $authority := genCA (printf "%s-ca" $name) 3650 }}
  {{- $hosts := list (include "skein.host" .) $name (printf "%s.%s" $name .Release.Namespace) "localhost" }}
  {{- $certificate := genSignedCert $name (list "127.0.0.1") $hosts 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
