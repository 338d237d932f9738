# What tokenmill gives its own local cluster, in flows/runtime/local.py, which has the reasons.
distributed:
  worker:
    memory: {target: 0.04, spill: 0.7, pause: false, terminate: 0.95}
    profile: {enabled: false}
    daemon: false
  scheduler:
    worker-ttl: null
    worker-saturation: 1.0
    dashboard: {tasks: {task-stream-length: 2000}}
    # More than there, since a pod that is evicted counts against the partitions that it held.
    allowed-failures: 3
  admin:
    tick: {interval: 200ms}
  nanny:
    pre-spawn-environ: {MALLOC_TRIM_THRESHOLD_: 16777216, MALLOC_MMAP_THRESHOLD_: 8388608}
