# `critical` pages: the job has stopped or is outside its objective. `warning` is for working hours.
# Each `for` outlasts its rate's window, so that one start-up, evaluation or checkpoint cannot fire it.
# Links lead to the external label `grafana`, if Prometheus has one.
groups:
  - name: otelprof.alerts
    interval: 30s
    rules:
      - alert: OtelprofStepTimeRegressed
        expr: |
          (
            otelprof:run:step_seconds:mean5m
            / quantile_over_time(0.5, otelprof:run:step_seconds:mean5m[6h] offset 15m) > 1.25
            and count_over_time(otelprof:run:step_seconds:mean5m[6h] offset 15m) >= 20
          ) or on (job, run_id, step_name) label_replace(
            otelprof:run:step_seconds:mean5m / otelprof:run:earlier_step_seconds > 1.25, "against", "earlier_runs", "", ""
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $labels.step_name }} steps take {{ $value | printf "%.1f" }} times as long
            {{ if $labels.against }}in run {{ $labels.run_id }} as in the runs before it{{ else }}as earlier in run {{ $labels.run_id }}{{ end }}.
          description: &time >-
            {{ range printf "topk(1, otelprof:rank:finding_priority{job=%q, run_id=%q, rank=~%q, kind!~'memory.*|stalled|failed|setting'})"
            $labels.job $labels.run_id (or $labels.rank ".*") | query -}}
            Rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }} has
            {{ with .Labels.kind }}the finding {{ . }}{{ else }}no finding of this kind{{ end }}
            {{- with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.site }}, at {{ . }}{{ end }}.
            {{- else }}No finding names a place.{{ end }}
          dashboard_url: &overview '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-overview?var-job={{ $labels.job | urlquery }}&var-run={{ $labels.run_id | urlquery }}'
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=1#otelprofsteptimeregressed'
          runbook: docs/runbook.md#otelprofsteptimeregressed

      - alert: OtelprofStepTimeOverObjective
        expr: |
          otelprof:run:step_seconds:mean5m > on (job, step_name) group_left otelprof:step_objective_seconds
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.step_name }} steps take {{ $value | humanizeDuration }} in run {{ $labels.run_id }}, which is over the objective."
          description: *time
          dashboard_url: *overview
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=2#otelprofsteptimeoverobjective'
          runbook: docs/runbook.md#otelprofsteptimeoverobjective

      - alert: OtelprofFirstTokenSlow
        expr: |
          otelprof:run:first_token_seconds:p90_5m > on (job) group_left otelprof:first_token_objective_seconds
          or (otelprof:run:first_token_seconds:p90_5m > 2 unless on (job) otelprof:first_token_objective_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: one {{ $labels.step_name }} step in ten of run {{ $labels.run_id }} takes over {{ $value | humanizeDuration }} to its first token."
          description: *time
          dashboard_url: &serving '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-serving?var-job={{ $labels.job | urlquery }}&var-run={{ $labels.run_id | urlquery }}'
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=3#otelproffirsttokenslow'
          runbook: docs/runbook.md#otelproffirsttokenslow

      # Some rank is stalled, and no rank is active, warming up, or evaluating, saving or compiling in time.
      - alert: OtelprofJobStalled
        expr: |
          time() - max by (job, run_id) (
            otelprof_last_activity_timestamp_seconds * on (job, instance, rank) group_left (run_id) otelprof:process:run
          ) > 300
          and on (job, run_id) (
            otelprof:process:run and on (job, instance, rank) (otelprof_stalled == 1 and otelprof_step_number)
          )
          unless on (job, run_id) (
            otelprof:process:run and on (job, instance, rank) (otelprof_paused == 1 unless ignoring (phase) otelprof_stalled == 1)
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: no rank of run {{ $labels.run_id }} has run an op for {{ $value | humanizeDuration }}."
          description: &stall >-
            {{ range printf "topk(1, otelprof:rank:finding_priority{job=%q, run_id=%q, rank=~%q, kind=~'stalled|'})"
            $labels.job $labels.run_id (or $labels.rank ".*") | query -}}
            Rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }} has
            {{ with .Labels.kind }}the finding {{ . }}{{ else }}no finding of this kind{{ end }}
            {{- with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.site }}, at {{ . }}{{ end }}.
            {{- else }}No finding names a place.{{ end }}
          dashboard_url: &ranks '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-ranks?var-job={{ $labels.job | urlquery }}&var-run={{ $labels.run_id | urlquery }}'
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=4#otelprofjobstalled'
          runbook: docs/runbook.md#otelprofjobstalled

      # The three that went first. Those that lost a peer or were told to stop are named only if there is no other.
      - alert: OtelprofRankGone
        expr: |
          topk by (job, run_id) (3, otelprof:rank:gone_seconds{how!~"lost_peer|terminated"})
          or topk by (job, run_id) (3,
            otelprof:rank:gone_seconds > 180 unless on (job, run_id) otelprof:rank:gone_seconds{how!~"lost_peer|terminated"}
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.job }}: rank {{ $labels.rank }} of run {{ $labels.run_id }}{{ with $labels.host }} on {{ . }}{{ end }}
            {{ if not $labels.how }}has not reported for {{ $value | humanizeDuration }}, and did not finish
            {{- else if eq $labels.how "lost_peer" }}lost another rank
            {{- else if eq $labels.how "terminated" }}was stopped by SIGTERM{{ else }}{{ $labels.how }}{{ end }}
            {{- with $labels.phase }} in the {{ . }} phase{{ end }}{{ with $labels.site }}, at {{ . }}{{ end }}.
          description: &gone >-
            {{ range printf "count(otelprof:rank:gone_seconds{job=%q, run_id=%q, how=~'lost_peer|terminated'})"
            $labels.job $labels.run_id | query }}Ranks that only lost a peer or were told to stop: {{ .Value }}.
            {{- else }}No rank has reported losing a peer.{{ end }}
          dashboard_url: *ranks
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=5#otelprofrankgone'
          runbook: docs/runbook.md#otelprofrankgone

      - alert: OtelprofStraggler
        expr: |
          quantile by (job, run_id) (0.75, otelprof:rank:waiting:ratio5m)
          - on (job, run_id) group_right otelprof:rank:waiting:ratio5m > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: the other ranks of run {{ $labels.run_id }} spend {{ $value | humanizePercentage }} of their time waiting for rank {{ $labels.rank }}{{ with $labels.host }} on {{ . }}{{ end }}
            {{- range printf "topk(1, otelprof:rank:late_in_group:ratio5m{job=%q, run_id=%q, rank=%q})" $labels.job $labels.run_id $labels.rank | query -}}
            , most of all in group {{ .Labels.group }} ({{ .Labels.description }}){{ end }}.
          description: *time
          dashboard_url: *ranks
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=6#otelprofstraggler'
          runbook: docs/runbook.md#otelprofstraggler

      - alert: OtelprofStarvedForData
        expr: max by (job, run_id) (otelprof:rank:data:ratio5m) > 0.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "topk(1, otelprof:rank:data:ratio5m{job=%q, run_id=%q})" $labels.job $labels.run_id | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            spends {{ $value | humanizePercentage }} of its time waiting for the DataLoader.
          description: *time
          dashboard_url: *overview
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=7#otelprofstarvedfordata'
          runbook: docs/runbook.md#otelprofstarvedfordata

      - alert: OtelprofRecompiling
        expr: max by (job, run_id) (otelprof:rank:compilations:increase10m) >= 3
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "topk(1, otelprof:rank:compilations:increase10m{job=%q, run_id=%q})" $labels.job $labels.run_id | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            keeps recompiling, {{ $value | printf "%.0f" }} times in the last ten minutes.
          description: *time
          dashboard_url: *overview
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=8#otelprofrecompiling'
          runbook: docs/runbook.md#otelprofrecompiling

      - alert: OtelprofDeviceMemoryNearlyFull
        expr: max by (job, run_id) (otelprof:rank:device_memory:ratio) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "topk(1, otelprof:rank:device_memory:ratio{job=%q, run_id=%q})" $labels.job $labels.run_id | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            has filled {{ $value | humanizePercentage }} of a device's memory with tensors.
          description: &memory >-
            {{ range printf "topk(1, otelprof:rank:finding_priority{job=%q, run_id=%q, rank=~%q, kind=~'memory.*|'})"
            $labels.job $labels.run_id (or $labels.rank ".*") | query -}}
            Rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }} has
            {{ with .Labels.kind }}the finding {{ . }}{{ else }}no finding of this kind{{ end }}
            {{- with .Labels.subject }} ({{ . }}){{ end }}{{ with .Labels.site }}, at {{ . }}{{ end }}.
            {{- else }}No finding names a place.{{ end }}
          dashboard_url: &ops '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-ops?var-job={{ $labels.job | urlquery }}&var-run={{ $labels.run_id | urlquery }}'
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=9#otelprofdevicememorynearlyfull'
          runbook: docs/runbook.md#otelprofdevicememorynearlyfull

      - alert: OtelprofDeviceMemoryGrowing
        expr: min by (job, run_id) (otelprof:rank:device_full_in_seconds) < 12 * 3600
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "bottomk(1, otelprof:rank:device_full_in_seconds{job=%q, run_id=%q})" $labels.job $labels.run_id | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            will fill a device in {{ $value | humanizeDuration }} at this rate.
          description: *memory
          dashboard_url: *ops
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=10#otelprofdevicememorygrowing'
          runbook: docs/runbook.md#otelprofdevicememorygrowing

      # Not while warming up, when cuDNN and searches for a batch size run out on purpose.
      - alert: OtelprofOutOfMemory
        expr: |
          topk by (job, run_id) (3, sum by (job, run_id, rank, host, device) (
            increase(otelprof_out_of_memory_total[10m]) * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
            and on (job, instance, rank) otelprof_step_number offset 10m
          ) > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: rank {{ $labels.rank }} of run {{ $labels.run_id }}{{ with $labels.host }} on {{ . }}{{ end }} ran out of memory on {{ $labels.device }}."
          description: *memory
          dashboard_url: *ops
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=11#otelprofoutofmemory'
          runbook: docs/runbook.md#otelprofoutofmemory

      - alert: OtelprofMemoryGrowing
        expr: |
          topk by (job, run_id) (3, max by (job, run_id, rank, host) (
            otelprof_finding{kind="memory_growth"} * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          ) == 1)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the memory of rank {{ $labels.rank }} of run {{ $labels.run_id }}{{ with $labels.host }} on {{ . }}{{ end }} grows steadily."
          description: *memory
          dashboard_url: *ops
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=12#otelprofmemorygrowing'
          runbook: docs/runbook.md#otelprofmemorygrowing

      - alert: OtelprofHostStarved
        expr: max by (job, run_id, reason) (otelprof:rank:host_wait:ratio5m) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "topk(1, otelprof:rank:host_wait:ratio5m{job=%q, run_id=%q, reason=%q})" $labels.job $labels.run_id $labels.reason | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            loses {{ $value | humanizePercentage }} of its time to the host ({{ $labels.reason }}).
          description: *time
          dashboard_url: *overview
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=13#otelprofhoststarved'
          runbook: docs/runbook.md#otelprofhoststarved

      # A rank that is ahead in another group waits there itself, and is named only if all do.
      # Scrapes are not simultaneous, so counts are compared only once they have stood still.
      - alert: OtelprofRankMissing
        expr: |
          topk by (job, run_id) (3,
            otelprof:rank:collectives_behind unless on (job, run_id, rank) (
              otelprof:rank:collectives_started
              > on (job, run_id, group) group_left min by (job, run_id, group) (otelprof:rank:collectives_started)
            )
            or on (job, run_id) otelprof:rank:collectives_behind
          )
          and on (job, run_id) (max by (job, run_id) (changes(otelprof:rank:collectives_started[3m])) == 0)
          and on (job, run_id) (otelprof:process:run and on (job, instance, rank) otelprof_stalled == 1)
          unless on (job, run_id) (
            otelprof:process:run and on (job, instance, rank) (otelprof_paused == 1 unless ignoring (phase) otelprof_stalled == 1)
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: run {{ $labels.run_id }} waits in a collective of group {{ $labels.group }}{{ with $labels.description }} ({{ . }}){{ end }} that rank {{ $labels.rank }}{{ with $labels.host }} on {{ . }}{{ end }} has not joined."
          description: *stall
          dashboard_url: *ranks
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=14#otelprofrankmissing'
          runbook: docs/runbook.md#otelprofrankmissing

      - alert: OtelprofTelemetryDropped
        expr: sum by (job, run_id, what, reason) (otelprof:rank:dropped:rate10m) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }}: in run {{ $labels.run_id }},
            {{ range printf "topk(1, otelprof:rank:dropped:rate10m{job=%q, run_id=%q, what=%q})" $labels.job $labels.run_id $labels.what | query -}}
            rank {{ .Labels.rank }}{{ with .Labels.host }} on {{ . }}{{ end }}{{ end }}
            is losing {{ $labels.what }} ({{ $labels.reason }}).
          dashboard_url: *ops
          runbook_url: '{{ or $externalLabels.grafana "http://127.0.0.1:3000" }}/d/otelprof-runbook?viewPanel=15#otelproftelemetrydropped'
          runbook: docs/runbook.md#otelproftelemetrydropped
