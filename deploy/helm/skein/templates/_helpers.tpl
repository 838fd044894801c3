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

{{/* The arguments that name the models. */}}
{{- define "skein.models" -}}
{{- $sources := list .Values.model.name -}}
{{- range .Values.extraModels -}}
{{- $sources = append $sources .source -}}
{{- if and (regexMatch "^/models(/|$)" .source) (not $.Values.model.volume) -}}
{{- fail (printf "extraModels: %s is under /models, so it needs model.volume" .name) -}}
{{- end -}}
{{- end -}}
{{- range $sources -}}
{{- if hasSuffix "@COMMIT" . -}}
{{- fail (printf "in the model %s, replace COMMIT with the commit that `skein model pull` prints" .) -}}
{{- end -}}
{{- end -}}
- {{ printf "--model=%s" .Values.model.name | quote }}
{{- include "skein.flags" (dict "models" (.Values.extraModels | default list)) }}
{{- end -}}

{{/* Keeps coordinators apart, so that one node or zone does not take them all. */}}
{{- define "skein.spreading" -}}
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
- topologyKey: {{ . }}
  maxSkew: 1
  whenUnsatisfiable: ScheduleAnyway
  matchLabelKeys: [pod-template-hash]
  labelSelector:
    matchLabels: {{- include "skein.selector" $ | nindent 6 }}
      app.kubernetes.io/component: coordinator
{{- end }}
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
