# OTELPROF_DIR=/path/to/otelprof-out docker compose -f deploy/grafana/compose.yml up -d
# For Tempo, also set OTELPROF_TRACES=tempo and COMPOSE_PROFILES=tempo.
# Jobs serve their metrics on the host's loopback, so the programs that talk to them share its network.
name: otelprof

x-bounded: &bounded
  restart: unless-stopped
  logging:
    driver: local
    options: {max-size: 10m, max-file: "3"}

services:
  collector:
    <<: *bounded
    image: otel/opentelemetry-collector-contrib:0.165.0
    network_mode: host
    mem_limit: 1g
    environment:
      OTELPROF_TRACES: ${OTELPROF_TRACES:-jaeger}
    volumes: ["./collector.yml:/etc/otelcol-contrib/config.yaml:ro"]

  jaeger:
    <<: *bounded
    # 2.21 removes the HTTP API through which Grafana searches Jaeger.
    image: jaegertracing/jaeger:2.20.0
    mem_limit: 4g
    command: [--config=/etc/jaeger/jaeger.yml]
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:14317:4317"]
    volumes:
      - ./jaeger.yml:/etc/jaeger/jaeger.yml:ro
      # Jaeger does not run as root. A new volume takes the mode of /tmp, so it can write there.
      - jaeger:/tmp

  tempo:
    <<: *bounded
    profiles: [tempo]
    image: grafana/tempo:3.1.1
    mem_limit: 4g
    command: [-config.file=/etc/tempo/tempo.yml]
    ports: ["127.0.0.1:3200:3200", "127.0.0.1:24317:4317"]
    volumes:
      - ./tempo.yml:/etc/tempo/tempo.yml:ro
      - tempo:/var/tempo

  prometheus:
    <<: *bounded
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --web.listen-address=127.0.0.1:9090
      - --web.enable-remote-write-receiver
      - --enable-feature=exemplar-storage
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --storage.tsdb.retention.size=10GB
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./rules:/etc/prometheus/rules:ro
      # Docker would create a missing folder as root, and jobs could then not write to it.
      - type: bind
        source: ${OTELPROF_DIR:-../../otelprof-out}
        target: /etc/prometheus/otelprof-out
        read_only: true
        bind: {create_host_path: false}
      - prometheus:/prometheus

  alertmanager:
    <<: *bounded
    image: prom/alertmanager:v0.28.1
    network_mode: host
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address=
      - --storage.path=/alertmanager
    volumes: ["./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro"]

  grafana:
    <<: *bounded
    image: grafana/grafana:12.0.2
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    volumes:
      - ./datasources/prometheus.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./datasources/${OTELPROF_TRACES:-jaeger}.yml:/etc/grafana/provisioning/datasources/traces.yml:ro
      - ./dashboards.yml:/etc/grafana/provisioning/dashboards/otelprof.yml:ro
      - ./dashboards:/etc/grafana/dashboards:ro
      - ./runbook:/etc/grafana/runbook:ro
      - grafana:/var/lib/grafana

volumes:
  jaeger:
  tempo:
  prometheus:
  grafana:
