{{- /* Mistakes that the schema cannot see, and that would otherwise show only in a pod. */}}
{{- if not (contains "steps" .Values.job) }}
{{- fail "`job` must be the text of a job file, and not its name. Add --set-file job=job.yaml." }}
{{- end }}
{{- $settings := regexReplaceAll `(?m)(^|\s)#.*$|\$\$\{` .Values.job "" }}
{{- range regexFindAll `\$\{\w+\}` $settings -1 }}
{{- $name := trimAll "${}" . }}
{{- if not (or (hasKey $.Values.env $name) $.Values.credentials.secret (has $name (list "HOME" "TMPDIR" "POD_NAME"))) }}
{{- fail (printf "The job file uses %s, which nothing sets. Add --set env.%s=..." . $name) }}
{{- end }}
{{- end }}
{{- range regexFindAll `(?m)(^|[\s"'\[,])[\w-]+\.py:\w` $settings -1 }}
{{- $name := regexReplaceAll `^[\s"'\[,]|\.py:\w$` . "" }}
{{- if not (or (hasKey $.Values.code $name) $.Values.workingDir) }}
{{- fail (printf "The job file uses %s.py, which no pod has. Add --set-file code.%s=%s.py" $name $name $name) }}
{{- end }}
{{- end }}
{{- if regexMatch `:[^/]*$` .Values.image.repository }}
{{- fail "image.repository ends in a tag. Give that as image.tag." }}
{{- end }}
{{- if and (ne .Values.schedule.kind "CronJob") (not .Values.schedule.cron) }}
{{- fail "schedule.kind is set, and no schedule. Add schedule.cron." }}
{{- end }}
{{- if and .Values.tls.secret (not (include "tokenmill.hasDeployments" .)) }}
{{- fail "tls.secret needs mode=cluster or mode=adaptive. One pod has no traffic to encrypt, and the operator has no certificate." }}
{{- end }}
{{- if and (eq .Values.mode "adaptive") (lt (int .Values.workers.count) (max 1 (int .Values.workers.min))) }}
{{- fail "workers.count is the most workers. Give at least 1, and at least workers.min." }}
{{- end }}
