{{- if and (include "tokenmill.hasDeployments" .) (not .Values.tls.secret) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenmill.tlsSecret" . }}
  labels:
    {{- include "tokenmill.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{ include "tokenmill.certificates" . }}
{{- end }}
