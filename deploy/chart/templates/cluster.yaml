{{- if include "tokenmill.hasDeployments" . }}
{{- $isAdaptive := eq .Values.mode "adaptive" }}
{{- $counts := dict "scheduler" 1 "worker" .Values.workers.count }}
{{- if $isAdaptive }}{{ $_ := set $counts "scaler" 1 }}{{ end }}
{{- /* What each role reads as it starts. A Deployment rolls only when its pod changes, so the pod has a checksum. */}}
{{- $dask := list (.Files.Get "files/dask.yaml") (include "tokenmill.certificates" .) }}
{{- $reads := dict "scheduler" $dask "worker" (list $dask .Values.job .Values.code) "scaler" (.Files.Glob "files/tokenmill_*.py") }}
{{- range $role, $count := $counts }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenmill.name" $ }}-{{ $role }}
  labels:
    {{- include "tokenmill.labels" $ | nindent 4 }}
spec:
  {{- if not (and $isAdaptive (eq $role "worker")) }}
  replicas: {{ int $count }}
  {{- end }}
  strategy: {type: Recreate}  # a run refuses a mix of versions
  selector:
    matchLabels:
      {{- include "tokenmill.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      {{- $annotations := dict "checksum/files" (get $reads $role | toJson | sha256sum) }}
      {{- include "tokenmill.podMetadata" (dict "root" $ "role" $role "annotations" $annotations) | nindent 6 }}
    spec:
      {{- include (printf "tokenmill.%sPod" $role) $ | nindent 6 }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenmill.name" . }}-scheduler
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
spec:
  {{- include "tokenmill.schedulerService" . | nindent 2 }}
  selector:
    {{- include "tokenmill.labels" . | nindent 4 }}
    app.kubernetes.io/component: scheduler
{{- end }}
