{{- define "tokenmill.jobSpec" -}}
backoffLimit: {{ int .Values.retries }}
{{- with .Values.deadlineSeconds }}
activeDeadlineSeconds: {{ int . }}
{{- end }}
podReplacementPolicy: Failed  # a pod that is still stopping holds the output
podFailurePolicy:
  rules:
    - action: Ignore  # an eviction costs no retry
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    - action: FailJob  # a rerun does not cure bad input
      onExitCodes: {operator: In, values: [2]}
template:
  metadata:
    {{- include "tokenmill.podMetadata" (dict "root" . "role" (include "tokenmill.firstRole" .)) | nindent 4 }}
  spec:
    {{- include "tokenmill.firstPod" . | nindent 4 }}
{{- end -}}

{{/* The operator gives its labels and annotations to each of its pods. */}}
{{- define "tokenmill.daskJob" -}}
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: {{ include "tokenmill.runName" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
    {{- with .Values.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .Values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  job:
    spec:
      {{- include "tokenmill.driverPod" . | nindent 6 }}
  cluster:
    spec:
      scheduler:
        spec:
          {{- include "tokenmill.schedulerPod" . | nindent 10 }}
        service:
          {{- include "tokenmill.schedulerService" . | nindent 10 }}
          selector:
            dask.org/cluster-name: {{ include "tokenmill.runName" . }}
            dask.org/component: scheduler
      worker:
        replicas: {{ int .Values.workers.count }}
        spec:
          {{- include "tokenmill.workerPod" . | nindent 10 }}
{{- end -}}
