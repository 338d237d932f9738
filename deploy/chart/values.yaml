# The text of the job file: --set-file job=job.yaml
job: ""
# Python files to put beside it, for its `map:` keys. --set-file code.clean=clean.py becomes clean.py.
code: {}

# single: one pod, with a local cluster inside it.
# cluster: a scheduler and workers that stay until the release is removed, and a pod for each run.
# adaptive: the same, with from `workers.min` to `workers.count` workers, as the backlog asks.
# operator: a DaskJob, for which the Dask operator starts and ends a cluster.
mode: single

schedule:
  cron: ""  # such as "0 2 * * *"; empty: run once, and again at each upgrade
  kind: CronJob  # or CronWorkflow, for Argo Workflows 3.6 or later
  timeZone: Etc/UTC
  suspend: false

retries: 5  # each one resumes
deadlineSeconds: 0  # for a run with its retries; 0 is none

image:
  repository: tokenmill  # built from deploy/Dockerfile
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each is the pod's request and its limit. --memory and Dask's limits follow from them.
# Sizes are spelt as in Kubernetes: 4Gi or 4G. A worker is one thread, so raise their count and not their cpu.
driver: {cpu: 2, memory: 4Gi}
scheduler: {cpu: 1, memory: 1Gi}
workers: {count: 4, min: 0, idleSeconds: 120, cpu: 1, memory: 1Gi}

spill:
  size: 10Gi
  storageClass: ""  # empty: the node's disk

credentials:
  secret: ""  # its keys become variables, such as AWS_ACCESS_KEY_ID and HF_TOKEN
tls:
  secret: ""  # with ca.crt, tls.crt and tls.key, for the modes cluster and adaptive; empty: the chart makes one
serviceAccount:
  create: true
  name: ""
  annotations: {}  # such as eks.amazonaws.com/role-arn

env: {}  # for the job file's ${NAME}, or such as AWS_ENDPOINT_URL
volumes: []  # for data on a disk that the driver and all workers share
volumeMounts: []
workingDir: ""  # for relative paths in the job file

networkPolicy:
  enabled: true
  monitoring: []  # the peers that may reach the dashboard and /metrics, as in a NetworkPolicy's `from`

podLabels: {}
podAnnotations: {}
# For all pods. `workers` may have its own of these three, as for spot nodes.
nodeSelector: {}
tolerations: []
affinity: {}
