# Scrapes every otelprof process on this host. Copy it to the folder in which jobs run, and there:
#   prometheus --config.file prometheus.yml --enable-feature=exemplar-storage --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: otelprof
    file_sd_configs:
      - files: [otelprof-out/targets/*.json]
