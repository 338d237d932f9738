{{/* The commands, ports and probes of each role. Dashboards listen on every address, for `kubectl port-forward`. */}}

{{- define "tokenmill.schedulerAddress" -}}
{{ include "tokenmill.protocol" . }}://{{ include (eq .Values.mode "operator" | ternary "tokenmill.runName" "tokenmill.name") . }}-scheduler:8786
{{- end -}}

{{/* A driver has no probe: it restarts stuck workers itself, and ends when it cannot go on. */}}
{{- define "tokenmill.driver" -}}
command:
  - tokenmill
  - run
  - /etc/tokenmill/job.yaml
  - --json
  - --memory={{ include "tokenmill.limit" (dict "role" "driver" "memory" .Values.driver.memory "spare" 0) }}
  - --spill-dir=/spill
{{- if eq .Values.mode "single" }}
  - --dashboard=0.0.0.0:8787
ports:
  - {name: http-dashboard, containerPort: 8787, protocol: TCP}
{{- else }}
  - --scheduler={{ include "tokenmill.schedulerAddress" . }}
  - --cluster-timeout=900
{{- end }}
{{- end -}}

{{- define "tokenmill.scheduler" -}}
command:
  - dask
  - scheduler
  - --protocol={{ include "tokenmill.protocol" . }}
  - --host=$(POD_IP)
  - --port=8786
  - --dashboard-address=0.0.0.0:8787
ports:
  - {name: tcp-comm, containerPort: 8786, protocol: TCP}
  - {name: http-dashboard, containerPort: 8787, protocol: TCP}
readinessProbe:
  httpGet: {path: /health, port: http-dashboard}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 12
livenessProbe:
  httpGet: {path: /health, port: http-dashboard}
  periodSeconds: 15
  timeoutSeconds: 10
  failureThreshold: 20
{{- end -}}

{{/* The nanny shares the pod, and takes up to 100 MB of it. */}}
{{- define "tokenmill.worker" -}}
command:
  - dask
  - worker
  - {{ include "tokenmill.schedulerAddress" . }}
  - --name=$({{ eq .Values.mode "operator" | ternary "DASK_WORKER_NAME" "POD_NAME" }})
  - --host=$(POD_IP)
  - --protocol={{ include "tokenmill.protocol" . }}
  - --nthreads=1
  - --memory-limit={{ include "tokenmill.limit" (dict "role" "workers" "memory" .Values.workers.memory "spare" 1e8) }}
  - --local-directory=/spill
  - --no-dashboard
  - --dashboard-address=$(POD_IP):8788
ports:
  - {name: http-health, containerPort: 8788, protocol: TCP}
readinessProbe:
  httpGet: {path: /health, port: http-health}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 30
livenessProbe:  # 20 minutes, since a long record can keep a worker from answering, and the driver acts after 15
  httpGet: {path: /health, port: http-health}
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 40
{{- end -}}

{{- define "tokenmill.submit" -}}
command: [python, /etc/tokenmill/submit.py, /etc/tokenmill/daskjob.json, /var/run/secrets/kubernetes.io/serviceaccount]
{{- end -}}

{{- define "tokenmill.scaler" -}}
command:
  - python
  - /etc/tokenmill/tokenmill_scale.py
  - http://{{ include "tokenmill.name" . }}-scheduler:8787
  - {{ include "tokenmill.name" . }}-worker
  - /var/run/secrets/kubernetes.io/serviceaccount
  - --least={{ int .Values.workers.min }}
  - --most={{ int .Values.workers.count }}
  - --idle-seconds={{ int .Values.workers.idleSeconds }}
{{- end -}}

{{- define "tokenmill.schedulerService" -}}
type: ClusterIP
ports:
  - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
  - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
{{- end -}}
