{{/* Short enough for "-worker-POOL" to follow it. */}}
{{- define "skein.name" -}}
{{- $name := contains "skein" .Release.Name | ternary .Release.Name (printf "%s-skein" .Release.Name) | replace "." "-" -}}
{{- $name = regexMatch "^[a-z]" $name | ternary $name (printf "skein-%s" $name) -}}
{{- if gt (len $name) 35 -}}
{{- printf "%s-%s" (trunc 28 $name) (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "skein.selector" -}}
app.kubernetes.io/name: skein
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "skein.labels" -}}
{{ include "skein.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "skein.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "skein.keys" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" (include "skein.name" .)) }}
{{- end -}}

{{/* The API's host. Every process shows a certificate for it, since workers are dialled by address. */}}
{{- define "skein.host" -}}
{{ include "skein.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{/* The label matchers of this release's metrics, as its ServiceMonitor labels them. */}}
{{- define "skein.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ .Release.Name }}"
{{- end -}}

{{/* The pools that are enabled, with their defaults filled in, as JSON. */}}
{{- define "skein.pools" -}}
{{- $pools := dict -}}
{{- range $name, $own := .Values.pools -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) ($own | default (dict "enabled" false)) -}}
{{- if $pool.enabled -}}
{{- $_ := set $pools $name $pool -}}
{{- end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}

{{/* A map of settings as arguments. Numbers go through JSON, which keeps a large one from becoming 1e+06. */}}
{{- define "skein.flags" -}}
{{- range $name, $setting := . }}
{{- range kindIs "slice" $setting | ternary $setting (list $setting) }}
{{- if kindIs "bool" . }}
{{- if . }}
- --{{ $name }}
{{- end }}
{{- else }}
- {{ printf "--%s=%s" $name (kindIs "string" . | ternary . (toJson .)) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}
