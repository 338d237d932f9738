{{- if eq .Values.mode "cluster" }}
{{- range $role, $count := dict "scheduler" 1 "worker" .Values.workers.count }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenmill.name" $ }}-{{ $role }}
  labels:
    {{- include "tokenmill.labels" $ | nindent 4 }}
spec:
  replicas: {{ int $count }}
  strategy: {type: Recreate}  # a run refuses a mix of versions
  selector:
    matchLabels:
      {{- include "tokenmill.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      {{- include "tokenmill.podMetadata" (dict "root" $ "role" $role) | nindent 6 }}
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
