# Runs of one script share a `job`, so everything here carries `run_id`. Nothing relies on a target being
# scraped, so pushed metrics work alike.
groups:
  - name: otelprof.recording
    interval: 30s
    rules:
      # Remembered for half an hour after a process has gone.
      - record: otelprof:process:last_seen_timestamp_seconds
        expr: |
          max by (job, instance, rank, run_id, host) (timestamp(otelprof_info))
          or otelprof:process:last_seen_timestamp_seconds > time() - 1800

      # One run for each process, even where a new one has taken the address of an old one.
      - record: otelprof:process:run
        expr: topk by (job, instance, rank) (1, otelprof:process:last_seen_timestamp_seconds) * 0 + 1

      # Ranks take each step together. One that evaluates or saves leaves that out of its step time, while
      # the others count their wait for it, so the least is the true one.
      - record: otelprof:run:step_seconds:mean5m
        expr: |
          min by (job, run_id, step_name) (
            rate(otelprof_step_duration_seconds_sum{step_name!="window"}[5m])
            / (rate(otelprof_step_duration_seconds_count[5m]) > 0)
            * on (job, instance, rank) group_left (run_id) otelprof:process:run
          )

      # That of the slowest of the job's earlier runs. It is fixed as a run begins, and kept for 6 hours.
      - record: otelprof:run:earlier_step_seconds
        expr: |
          (otelprof:run:earlier_step_seconds and otelprof:run:step_seconds:mean5m unless otelprof:run:step_seconds:mean5m offset 6h)
          or (otelprof:run:step_seconds:mean5m * 0 unless otelprof:run:step_seconds:mean5m offset 5m)
          + on (job, step_name) group_left max by (job, step_name) (
            quantile_over_time(0.5, otelprof:run:step_seconds:mean5m[6h])
            and count_over_time(otelprof:run:step_seconds:mean5m[6h]) >= 20
          )

      - record: otelprof:run:first_token_seconds:p90_5m
        expr: |
          histogram_quantile(0.9, sum by (job, run_id, step_name, le) (
            rate(otelprof_time_to_first_token_seconds_bucket[5m])
            * on (job, instance, rank) group_left (run_id) otelprof:process:run
          ))

      # A process whose probe cannot see groups has one count for all.
      - record: otelprof:rank:collectives_started
        expr: |
          sum by (job, run_id, rank, host, group, description) (
            (otelprof_group_collectives_total or on (job, instance, rank) otelprof_collectives_started_total)
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      - record: otelprof:rank:collectives_behind
        expr: |
          max by (job, run_id, group) (otelprof:rank:collectives_started)
          - on (job, run_id, group) group_right otelprof:rank:collectives_started > 0

      - record: otelprof:rank:in_group:ratio5m
        expr: |
          sum by (job, run_id, rank, host, group, description) (
            rate(otelprof_group_collective_seconds_total[5m]) * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # How much longer the group's other ranks are in its collectives, as a share of their time.
      - record: otelprof:rank:late_in_group:ratio5m
        expr: |
          quantile by (job, run_id, group) (0.75, otelprof:rank:in_group:ratio5m)
          - on (job, run_id, group) group_right otelprof:rank:in_group:ratio5m > 0.02

      - record: otelprof:rank:phase_seconds:rate5m
        expr: |
          sum by (job, run_id, rank, host, phase) (
            rate(otelprof_phase_seconds_total{step_name!="window"}[5m])
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # Two ratios divide by this, and it reads every phase of every rank.
      - record: otelprof:rank:seconds:rate5m
        expr: sum without (phase) (otelprof:rank:phase_seconds:rate5m)

      # A rank that evaluates or saves while the others wait is not late.
      - record: otelprof:rank:host_waiting:ratio5m
        expr: |
          sum without (phase) (otelprof:rank:phase_seconds:rate5m{phase=~"collective|eval|checkpoint|idle"})
          / (otelprof:rank:seconds:rate5m > 0)

      # CUDA events show most waiting for NCCL in every step. Steps whose kernels were recorded show all of it.
      - record: otelprof:rank:waiting:ratio5m
        expr: |
          max by (job, run_id, rank, host) (
            rate(otelprof_gpu_collective_seconds_total[5m]) / (rate(otelprof_gpu_step_seconds_total[5m]) > 0)
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          ) > otelprof:rank:host_waiting:ratio5m
          or otelprof:rank:host_waiting:ratio5m

      - record: otelprof:rank:data:ratio5m
        expr: |
          sum without (phase) (otelprof:rank:phase_seconds:rate5m{phase="data"})
          / (otelprof:rank:seconds:rate5m > 0)

      - record: otelprof:process:finished
        expr: |
          max by (job, instance, rank) (last_over_time(otelprof_finished[35m]))
          * on (job, instance, rank) group_left (run_id) otelprof:process:run

      # A process says so in its last push, or in the labels of its scrape target.
      - record: otelprof:process:ended
        expr: |
          topk by (job, instance, rank) (1, max by (job, instance, rank, how, phase, site) (last_over_time(otelprof_ended[35m])))
          * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          or on (job, instance, rank) (
            topk by (job, instance) (1, up{how!=""} == 0) + on (job, instance) group_right (how, phase, site) otelprof:process:run
          )

      - record: otelprof:rank:silent_seconds
        expr: time() - topk by (job, run_id, rank) (1, otelprof:process:last_seen_timestamp_seconds)

      # A rank that has said nothing has not just finished if its target is listed and down, or it pushed and never
      # said so, or the others step on without it.
      - record: otelprof:rank:gone_seconds
        expr: |
          max without (instance) (
            otelprof:rank:silent_seconds * on (job, instance, rank, run_id, host) group_left (how, phase, site) otelprof:process:ended
            or on (job, run_id, rank) (
              otelprof:rank:silent_seconds > 180
              and on (job, run_id, rank) (
                (otelprof:process:run and on (job, instance) up == 0)
                or (otelprof:process:run unless on (job, instance) last_over_time(up[35m]))
                or (otelprof:process:run and on (job, run_id) (
                  otelprof:process:run and on (job, instance, rank) otelprof_last_step_timestamp_seconds > time() - 120
                ))
              )
              unless on (job, run_id, rank) otelprof:process:finished == 1
            )
          )

      # Waiting for other ranks is a sign of their findings, and no finding of this rank.
      - record: otelprof:rank:finding_share
        expr: |
          max by (job, run_id, rank, host, kind, subject, site) (
            otelprof_finding_share{subject!="collective"} * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # Alerts name the highest. A change comes before a cost that was always there, and a lone process is named in any case.
      - record: otelprof:rank:finding_priority
        expr: |
          otelprof:rank:finding_share{kind=~"regression|drift|host"} + 1
          or otelprof:rank:finding_share
          or max without (instance) (otelprof:process:run) - 2 and on (job, run_id) count by (job, run_id) (otelprof:process:run) == 1

      # Ranks wait for each other, so a run loses what its worst rank does. A stalled run loses all of its time.
      - record: otelprof:run:lost:ratio
        expr: |
          max by (job, run_id) (
            sum without (kind, subject, site) (otelprof:rank:finding_share)
            or (otelprof_stalled * on (job, instance, rank) group_left (run_id, host) otelprof:process:run)
          )

      - record: otelprof:rank:compilations:increase10m
        expr: |
          max by (job, run_id, rank, host) (
            increase(otelprof_compilations_total[10m]) * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # What torch reserves says little, since it gives nothing back until it must.
      - record: otelprof:rank:device_memory:ratio
        expr: |
          max by (job, run_id, rank, host) (
            otelprof_memory_peak_bytes / otelprof_memory_capacity_bytes
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # The floor has risen twice running, which one jump after warm-up cannot do.
      - record: otelprof:rank:device_full_in_seconds
        expr: |
          min by (job, run_id, rank, host) (
            (otelprof_memory_capacity_bytes - otelprof_memory_allocated_bytes)
            / ((min_over_time(otelprof_memory_allocated_bytes[15m]) - (
              min_over_time(otelprof_memory_allocated_bytes[15m] offset 15m) > min_over_time(otelprof_memory_allocated_bytes[15m] offset 30m)
            ) > 0) / 900)
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      - record: otelprof:rank:host_wait:ratio5m
        expr: |
          max by (job, run_id, rank, host, reason) (
            (rate(otelprof_host_wait_seconds_total[5m]) > 0) * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )

      # Rate limits and rotation are by design.
      - record: otelprof:rank:dropped:rate10m
        expr: |
          sum by (job, run_id, rank, host, what, reason) (
            (rate(otelprof_dropped_total{reason!~"rate_limited|rotated"}[10m]) > 0)
            * on (job, instance, rank) group_left (run_id, host) otelprof:process:run
          )
