{{- if and .Values.schedule.cron (eq .Values.schedule.kind "CronWorkflow") }}
{{- $pod := include "tokenmill.firstPod" . | fromYaml }}
apiVersion: argoproj.io/v1alpha1
kind: CronWorkflow
metadata:
  name: {{ include "tokenmill.name" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
spec:
  schedules: [{{ .Values.schedule.cron | quote }}]
  timezone: {{ .Values.schedule.timeZone | quote }}
  suspend: {{ .Values.schedule.suspend }}
  concurrencyPolicy: Forbid
  workflowSpec:
    entrypoint: run
    {{- with .Values.deadlineSeconds }}
    activeDeadlineSeconds: {{ int . }}
    {{- end }}
    podMetadata:
      {{- include "tokenmill.podMetadata" (dict "root" . "role" (include "tokenmill.firstRole" .)) | nindent 6 }}
    podSpecPatch: {{ pick $pod "enableServiceLinks" | toJson | quote }}
    {{- /* Argo's executor needs the token of the service account. */}}
    {{- omit $pod "containers" "restartPolicy" "enableServiceLinks" "automountServiceAccountToken" | toYaml | nindent 4 }}
    templates:
      - name: run
        retryStrategy:
          limit: {{ int .Values.retries | quote }}
          retryPolicy: Always
          expression: lastRetry.exitCode != "2"  # a rerun does not cure bad input
          backoff: {duration: 10s, factor: "2"}
        container:
          {{- omit (first $pod.containers) "name" | toYaml | nindent 10 }}
{{- end }}
