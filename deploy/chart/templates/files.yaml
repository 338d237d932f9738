{{- $job := required "The chart needs a job file. Add --set-file job=job.yaml." .Values.job }}
{{- if not (contains "steps" $job) }}
{{- fail "`job` must be the text of a job file, and not its name. Use --set-file job=job.yaml." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenmill.name" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
data:
  job.yaml: {{ toJson $job }}
  dask.yaml: {{ .Files.Get "files/dask.yaml" | toJson }}
  {{- if include "tokenmill.submits" . }}
  submit.py: {{ .Files.Get "files/submit.py" | toJson }}
  daskjob.json: {{ include "tokenmill.daskJob" . | fromYaml | toJson | toJson }}
  {{- end }}
