# Scrapes every otelprof process that lists itself in otelprof-out beside this file. The Compose file mounts
# OTELPROF_DIR there. Pushed metrics arrive from the Collector by remote write.
global:
  scrape_interval: 15s

# Alerts link to Grafana on this host. For another address, add `external_labels: {grafana: URL}` above.
rule_files: [rules/*.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: [127.0.0.1:9093]

scrape_configs:
  - job_name: otelprof
    file_sd_configs:
      - files: [otelprof-out/targets/*.json]
        # A shared file system gives no notice of changes.
        refresh_interval: 30s
