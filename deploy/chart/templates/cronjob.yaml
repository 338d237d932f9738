{{- if and .Values.schedule.cron (eq .Values.schedule.kind "CronJob") }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "tokenmill.name" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
spec:
  schedule: {{ .Values.schedule.cron | quote }}
  timeZone: {{ .Values.schedule.timeZone | quote }}
  suspend: {{ .Values.schedule.suspend }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- include "tokenmill.jobSpec" . | nindent 6 }}
{{- end }}
