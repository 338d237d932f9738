apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenmill.name" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
data:
  job.yaml: {{ toJson .Values.job }}
  {{- range $name, $text := .Values.code }}
  {{ $name }}.py: {{ toJson $text }}
  {{- end }}
  dask.yaml: {{ .Files.Get "files/dask.yaml" | toJson }}
  tokenmill_kube.py: {{ .Files.Get "files/tokenmill_kube.py" | toJson }}
  {{- if eq .Values.mode "adaptive" }}
  tokenmill_scale.py: {{ .Files.Get "files/tokenmill_scale.py" | toJson }}
  {{- end }}
  {{- if include "tokenmill.submits" . }}
  submit.py: {{ .Files.Get "files/submit.py" | toJson }}
  daskjob.json: {{ include "tokenmill.daskJob" . | fromYaml | toJson | toJson }}
  {{- end }}
