apiVersion: 1
providers:
  - name: otelprof
    folder: otelprof
    type: file
    options: {path: /etc/grafana/dashboards}
  - name: otelprof-runbook
    folder: otelprof
    type: file
    options: {path: /etc/grafana/runbook}
