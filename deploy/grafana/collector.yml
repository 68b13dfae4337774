receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:4317"}
      http: {endpoint: "127.0.0.1:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 800}

exporters:
  # otelprof's requests are batches already, of a size that gRPC takes.
  otlp_grpc/jaeger:
    endpoint: 127.0.0.1:14317
    tls: {insecure: true}
  otlp_grpc/tempo:
    endpoint: 127.0.0.1:24317
    tls: {insecure: true}
  # `job` is then service.name, and `instance` is service.instance.id.
  prometheus_remote_write:
    http: {endpoint: "http://127.0.0.1:9090/api/v1/write"}
    # The names have their units and `_total` already.
    translation_strategy: UnderscoreEscapingWithoutSuffixes

  # The stack has no log store, so findings go to the Collector's own log.
  debug: {verbosity: normal}

service:
  telemetry:
    metrics: {level: none}
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: ["otlp_grpc/${env:OTELPROF_TRACES:-jaeger}"]
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [prometheus_remote_write]}
    logs: {receivers: [otlp], processors: [memory_limiter], exporters: [debug]}
