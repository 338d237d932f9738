{{/* The operator and CronJobs add to a name, within 63 characters. A long one keeps a hash of what it loses. */}}
{{- define "tokenmill.name" -}}
{{- $name := contains "tokenmill" .Release.Name | ternary .Release.Name (printf "%s-tokenmill" .Release.Name) -}}
{{- gt (len $name) 36 | ternary (printf "%s-%s" (trunc 30 $name) (sha256sum $name | trunc 5)) $name -}}
{{- end -}}

{{/* A Job cannot be changed, so each revision has its own. */}}
{{- define "tokenmill.runName" -}}
{{ include "tokenmill.name" . }}{{ if not .Values.schedule.cron }}-{{ .Release.Revision }}{{ end }}
{{- end -}}

{{- define "tokenmill.labels" -}}
app.kubernetes.io/name: tokenmill
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tokenmill.account" -}}
{{- .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "tokenmill.name" .) "default") -}}
{{- end -}}

{{/* Not empty if a schedule starts DaskJobs, which takes a pod of its own with its own rights. */}}
{{- define "tokenmill.submits" -}}
{{- if and (eq .Values.mode "operator") .Values.schedule.cron }}yes{{ end -}}
{{- end -}}

{{/* Not empty if the scheduler and the workers are Deployments. */}}
{{- define "tokenmill.hasDeployments" -}}
{{- if has .Values.mode (list "cluster" "adaptive") }}yes{{ end -}}
{{- end -}}

{{- define "tokenmill.protocol" -}}
{{- include "tokenmill.hasDeployments" . | empty | ternary "tcp" "tls" -}}
{{- end -}}

{{- define "tokenmill.tlsSecret" -}}
{{- .Values.tls.secret | default (printf "%s-tls" (include "tokenmill.name" .)) -}}
{{- end -}}

{{/* That Secret's data as JSON. The chart makes its own once, and finds it again at each upgrade. */}}
{{- define "tokenmill.certificates" -}}
{{- if not (hasKey .Values.tls "data") -}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "tokenmill.tlsSecret" .)).data | default dict -}}
{{- if not (or $data .Values.tls.secret) -}}
{{- /* The authority's key is not kept, so it can sign nothing else. */ -}}
{{- $authority := genCA (printf "%s-authority" (include "tokenmill.name" .)) 3650 -}}
{{- $own := genSignedCert (include "tokenmill.name" .) nil nil 3650 $authority -}}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) -}}
{{- end -}}
{{- /* Several templates ask, and each must get the same. */ -}}
{{- $_ := set .Values.tls "data" $data -}}
{{- end -}}
{{- toJson .Values.tls.data -}}
{{- end -}}

{{/* Nine tenths of a pod's memory, less `spare`, in bytes. The kernel would kill the whole pod at its limit. */}}
{{- define "tokenmill.limit" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $bytes := mulf (regexFind "^[0-9.]+" .memory) (get $units (regexFind "[A-Za-z]+$" .memory)) -}}
{{- if lt $bytes 6e8 }}{{ fail (printf "%s.memory is %s, which no step fits. Give at least 1Gi." .role .memory) }}{{ end -}}
{{- subf (mulf $bytes 0.9) .spare | int64 -}}
{{- end -}}
