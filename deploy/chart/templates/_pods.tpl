{{/* What all pods share. It takes `root`, `role`, `size`, `restart`, and the role's part of the `container`. */}}
{{- define "tokenmill.pod" -}}
{{- $values := .root.Values -}}
{{- $isTrusted := has .role (list "driver" "worker") -}}
{{- $hasTls := and (include "tokenmill.hasDeployments" .root) (has .role (list "driver" "scheduler" "worker")) -}}
restartPolicy: {{ .restart }}
{{- if has .role (list "submit" "scaler") }}
serviceAccountName: {{ include "tokenmill.name" .root }}-{{ .role }}
{{- else }}
serviceAccountName: {{ include "tokenmill.account" .root }}
automountServiceAccountToken: false
{{- end }}
enableServiceLinks: false  # Dask would take the variables of a Service named dask for settings
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ . | quote }}
{{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.size $key | default (get $values $key) }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
containers:
  - name: {{ .role }}
    image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    imagePullPolicy: {{ $values.image.pullPolicy }}
    {{- .container | nindent 4 }}
    {{- if and $isTrusted $values.workingDir }}
    workingDir: {{ $values.workingDir | quote }}
    {{- end }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    resources:
      requests: {cpu: {{ .size.cpu | quote }}, memory: {{ .size.memory | quote }}}
      limits: {cpu: {{ .size.cpu | quote }}, memory: {{ .size.memory | quote }}}
    env:
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      {{- $env := dict "HOME" "/spill" "TMPDIR" "/spill" "TOKENIZERS_PARALLELISM" "false" "ARROW_DEFAULT_MEMORY_POOL" "system" }}
      {{- if has .role (list "scheduler" "worker") }}
      {{- $_ := set $env "DASK_CONFIG" "/etc/tokenmill/dask.yaml" }}
      {{- else }}
      {{- /* The last run's pod may still be ending, and exit code 2 is never retried. */}}
      {{- $_ := set $env "TOKENMILL_CLAIM_WAIT_SECONDS" "600" }}
      {{- end }}
      {{- if $hasTls }}
      {{- $_ := set $env "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION" "True" }}
      {{- $_ := set $env "DASK_DISTRIBUTED__COMM__TLS__CA_FILE" "/etc/dask-tls/ca.crt" }}
      {{- range list "CLIENT" "SCHEDULER" "WORKER" }}
      {{- $_ := set $env (printf "DASK_DISTRIBUTED__COMM__TLS__%s__CERT" .) "/etc/dask-tls/tls.crt" }}
      {{- $_ := set $env (printf "DASK_DISTRIBUTED__COMM__TLS__%s__KEY" .) "/etc/dask-tls/tls.key" }}
      {{- end }}
      {{- end }}
      {{- range $name, $value := mergeOverwrite $env $values.env }}
      - {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
      {{- end }}
    {{- if and $isTrusted $values.credentials.secret }}
    envFrom:
      - secretRef: {name: {{ $values.credentials.secret | quote }}}
    {{- end }}
    volumeMounts:
      - {name: files, mountPath: /etc/tokenmill, readOnly: true}
      - {name: spill, mountPath: /spill}
      {{- if $hasTls }}
      - {name: dask-tls, mountPath: /etc/dask-tls, readOnly: true}
      {{- end }}
      {{- range $isTrusted | ternary $values.volumeMounts list }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: files
    configMap:
      name: {{ include "tokenmill.name" .root }}
      {{- /* Python looks beside a script first, so a user's email.py would hide the standard library's. */}}
      {{- with get (dict "submit" (list "submit.py" "daskjob.json") "scaler" (list "tokenmill_scale.py")) .role }}
      items:
        {{- range append . "tokenmill_kube.py" }}
        - {key: {{ . }}, path: {{ . }}}
        {{- end }}
      {{- end }}
  - name: spill
    {{- if and $isTrusted $values.spill.storageClass }}
    ephemeral:
      volumeClaimTemplate:
        spec:
          accessModes: [ReadWriteOnce]
          storageClassName: {{ $values.spill.storageClass | quote }}
          resources: {requests: {storage: {{ $values.spill.size }}}}
    {{- else }}
    emptyDir: {sizeLimit: {{ $values.spill.size }}}
    {{- end }}
  {{- if $hasTls }}
  - name: dask-tls
    secret: {secretName: {{ include "tokenmill.tlsSecret" .root | quote }}}
  {{- end }}
  {{- range $isTrusted | ternary $values.volumes list }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{- define "tokenmill.podMetadata" -}}
labels:
  {{- include "tokenmill.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .role }}
  {{- with .root.Values.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with merge (.annotations | default dict) .root.Values.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "tokenmill.driverPod" -}}
{{- include "tokenmill.pod" (dict "root" . "role" "driver" "size" .Values.driver "restart" "Never" "container" (include "tokenmill.driver" .)) -}}
{{- end -}}

{{- define "tokenmill.schedulerPod" -}}
{{- include "tokenmill.pod" (dict "root" . "role" "scheduler" "size" .Values.scheduler "restart" "Always" "container" (include "tokenmill.scheduler" .)) -}}
{{- end -}}

{{- define "tokenmill.workerPod" -}}
{{- include "tokenmill.pod" (dict "root" . "role" "worker" "size" .Values.workers "restart" "Always" "container" (include "tokenmill.worker" .)) -}}
{{- end -}}

{{- define "tokenmill.scalerPod" -}}
{{- include "tokenmill.pod" (dict "root" . "role" "scaler" "size" (dict "cpu" "50m" "memory" "64Mi") "restart" "Always" "container" (include "tokenmill.scaler" .)) -}}
{{- end -}}

{{/* The pod that a Job or a schedule starts. */}}
{{- define "tokenmill.firstPod" -}}
{{- if include "tokenmill.submits" . -}}
{{- include "tokenmill.pod" (dict "root" . "role" "submit" "size" (dict "cpu" "50m" "memory" "64Mi") "restart" "Never" "container" (include "tokenmill.submit" .)) -}}
{{- else -}}
{{- include "tokenmill.driverPod" . -}}
{{- end -}}
{{- end -}}

{{- define "tokenmill.firstRole" -}}
{{- include "tokenmill.submits" . | empty | ternary "driver" "submit" -}}
{{- end -}}
