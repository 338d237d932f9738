{{- $name := include "tokenmill.name" . }}
{{- $submits := include "tokenmill.submits" . }}
{{- $isArgo := and .Values.schedule.cron (eq .Values.schedule.kind "CronWorkflow") }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tokenmill.account" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
{{- end }}
{{- if $submits }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-submit
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
---
{{- end }}
{{- if or $submits $isArgo }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
rules:
  {{- if $submits }}
  - {apiGroups: [kubernetes.dask.org], resources: [daskjobs], verbs: [create]}
  - {apiGroups: [kubernetes.dask.org], resources: [daskjobs], resourceNames: [{{ $name }}], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], resourceNames: [{{ $name }}-runner], verbs: [get]}
  {{- end }}
  {{- if $isArgo }}
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ empty $submits | ternary (include "tokenmill.account" .) (printf "%s-submit" $name) }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
