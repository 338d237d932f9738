{{- /* Dask has no login, and whoever reaches a scheduler or a worker runs code with its credentials. */}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenmill.name" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenmill.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "tokenmill.labels" . | nindent 14 }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: 8787, protocol: TCP}]
    {{- end }}
{{- end }}
