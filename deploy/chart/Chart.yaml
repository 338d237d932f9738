apiVersion: v2
name: tokenmill
description: Run a tokenmill job file, once or on a schedule.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
