{{- if not .Values.schedule.cron }}
{{- if eq .Values.mode "operator" }}
{{- include "tokenmill.daskJob" . }}
{{- else }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "tokenmill.runName" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
spec:
  {{- include "tokenmill.jobSpec" . | nindent 2 }}
{{- end }}
{{- end }}
