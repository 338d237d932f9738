apiVersion: v2
name: tokenmill
description: Run a tokenmill job file, once or on a schedule.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
