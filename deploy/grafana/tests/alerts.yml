# promtool test rules deploy/grafana/tests/alerts.yml
# In each test, the runs share one job. Run `bad` must fire, and the others come near and must not.
rule_files: [../rules/*.yml]
evaluation_interval: 1m
group_eval_order: [otelprof.objectives, otelprof.recording, otelprof.alerts]

tests:
  - name: step time regressed
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x70
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="bad", rank="0", step_name="train"}'
        values: 0+60x70
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="bad", rank="0", step_name="train"}'
        values: 0+60x39 2380+40x30
      # 20 % slower.
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near"}'
        values: 1x70
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="near", rank="0", step_name="train"}'
        values: 0+60x70
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="near", rank="0", step_name="train"}'
        values: 0+60x39 2390+50x30
      # Rank 0 saves from minute 40 on, and rank 1 counts its wait.
      - series: 'otelprof_info{job="j", instance="saving/0", rank="0", run_id="saving"}'
        values: 1x70
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="saving/0", rank="0", step_name="train"}'
        values: 0+60x39 2380+40x30
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="saving/0", rank="0", step_name="train"}'
        values: 0+60x39 2380+40x30
      - series: 'otelprof_info{job="j", instance="saving/1", rank="1", run_id="saving"}'
        values: 1x70
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="saving/1", rank="1", step_name="train"}'
        values: 0+60x70
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="saving/1", rank="1", step_name="train"}'
        values: 0+60x39 2380+40x30
    alert_rule_test:
      - {alertname: OtelprofStepTimeRegressed, eval_time: 50m, exp_alerts: []}
      - alertname: OtelprofStepTimeRegressed
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, step_name: train, severity: warning}
            exp_annotations:
              summary: "j: train steps take 1.5 times as long as earlier in run bad."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=1#otelprofsteptimeregressed"
              runbook: "docs/runbook.md#otelprofsteptimeregressed"

  - name: step time over the objective
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="train_gpt", instance="bad", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_step_duration_seconds_sum{job="train_gpt", instance="bad", rank="0", step_name="train"}'
        values: 0+60x20
      - series: 'otelprof_step_duration_seconds_count{job="train_gpt", instance="bad", rank="0", step_name="train"}'
        values: 0+100x20
      - series: 'otelprof_info{job="train_gpt", instance="near", rank="0", run_id="near"}'
        values: 1x20
      - series: 'otelprof_step_duration_seconds_sum{job="train_gpt", instance="near", rank="0", step_name="train"}'
        values: 0+60x20
      - series: 'otelprof_step_duration_seconds_count{job="train_gpt", instance="near", rank="0", step_name="train"}'
        values: 0+125x20
    alert_rule_test:
      - {alertname: OtelprofStepTimeOverObjective, eval_time: 9m, exp_alerts: []}
      - alertname: OtelprofStepTimeOverObjective
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: train_gpt, run_id: bad, step_name: train, severity: critical}
            exp_annotations:
              summary: "train_gpt: train steps take 600ms in run bad, which is over the objective."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=train_gpt&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=2#otelprofsteptimeoverobjective"
              runbook: "docs/runbook.md#otelprofsteptimeoverobjective"

  - name: job stalled
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="bad", rank="0"}'
        values: 0x5 1x15
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="bad", rank="0"}'
        values: 0+60x4 240x15
      - series: 'otelprof_step_number{job="j", instance="bad", rank="0"}'
        values: 7x20
      # A server with no request.
      - series: 'otelprof_info{job="j", instance="idle", rank="0", run_id="idle"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="idle", rank="0"}'
        values: 0x20
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="idle", rank="0"}'
        values: 0+60x4 240x15
      - series: 'otelprof_step_number{job="j", instance="idle", rank="0"}'
        values: 7x20
      - series: 'otelprof_info{job="j", instance="warming_up", rank="0", run_id="warming_up"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="warming_up", rank="0"}'
        values: 0x5 1x15
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="warming_up", rank="0"}'
        values: 0+60x4 240x15
      # Rank 1 waits for rank 0.
      - series: 'otelprof_info{job="j", instance="saving/0", rank="0", run_id="saving"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="saving/0", rank="0"}'
        values: 0x20
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="saving/0", rank="0"}'
        values: 0+60x4 240x15
      - series: 'otelprof_step_number{job="j", instance="saving/0", rank="0"}'
        values: 7x20
      - series: 'otelprof_paused{job="j", instance="saving/0", rank="0", phase="checkpoint"}'
        values: 1x20
      - series: 'otelprof_info{job="j", instance="saving/1", rank="1", run_id="saving"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="saving/1", rank="1"}'
        values: 0x5 1x15
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="saving/1", rank="1"}'
        values: 0+60x4 240x15
      - series: 'otelprof_step_number{job="j", instance="saving/1", rank="1"}'
        values: 7x20
      - series: 'otelprof_info{job="j", instance="evaluating/0", rank="0", run_id="evaluating"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="evaluating/0", rank="0"}'
        values: 0x20
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="evaluating/0", rank="0"}'
        values: 0+60x20
      - series: 'otelprof_step_number{job="j", instance="evaluating/0", rank="0"}'
        values: 7x20
      - series: 'otelprof_info{job="j", instance="evaluating/1", rank="1", run_id="evaluating"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="evaluating/1", rank="1"}'
        values: 0x5 1x15
      - series: 'otelprof_last_activity_timestamp_seconds{job="j", instance="evaluating/1", rank="1"}'
        values: 0+60x4 240x15
      - series: 'otelprof_step_number{job="j", instance="evaluating/1", rank="1"}'
        values: 7x20
    alert_rule_test:
      - {alertname: OtelprofJobStalled, eval_time: 10m, exp_alerts: []}
      - alertname: OtelprofJobStalled
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, severity: critical}
            exp_annotations:
              summary: "j: no rank of run bad has run an op for 10m 0s."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=4#otelprofjobstalled"
              runbook: "docs/runbook.md#otelprofjobstalled"

  - name: rank gone, scraped
    interval: 1m
    input_series:
      # Killed, so its target stays listed.
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x9 stale
      - series: 'up{job="j", instance="bad"}'
        values: 1x9 0x20
      # The other rank steps on without it.
      - series: 'otelprof_info{job="j", instance="bad_too/1", rank="1", run_id="bad_too"}'
        values: 1x9 stale
      - series: 'up{job="j", instance="bad_too/1"}'
        values: 1x9 stale
      - series: 'otelprof_info{job="j", instance="bad_too/0", rank="0", run_id="bad_too"}'
        values: 1x30
      - series: 'up{job="j", instance="bad_too/0"}'
        values: 1x30
      - series: 'otelprof_last_step_timestamp_seconds{job="j", instance="bad_too/0", rank="0"}'
        values: 0+60x30
      # Rank 1 has finished, and rank 0 is still saving.
      - series: 'otelprof_info{job="j", instance="done/1", rank="1", run_id="done"}'
        values: 1x9 stale
      - series: 'up{job="j", instance="done/1"}'
        values: 1x9 stale
      - series: 'otelprof_info{job="j", instance="done/0", rank="0", run_id="done"}'
        values: 1x30
      - series: 'up{job="j", instance="done/0"}'
        values: 1x30
      - series: 'otelprof_last_step_timestamp_seconds{job="j", instance="done/0", rank="0"}'
        values: 0+60x9 540x20
    alert_rule_test:
      - {alertname: OtelprofRankGone, eval_time: 13m, exp_alerts: []}
      - alertname: OtelprofRankGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "0", severity: critical}
            exp_annotations:
              summary: "j: rank 0 of run bad has not reported for 11m 0s, and did not finish."
              description: "No rank has reported losing a peer."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"
          - exp_labels: {job: j, run_id: bad_too, rank: "1", severity: critical}
            exp_annotations:
              summary: "j: rank 1 of run bad_too has not reported for 11m 0s, and did not finish."
              description: "No rank has reported losing a peer."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad_too"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"

  - name: rank gone, pushed
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x9
      - series: 'otelprof_finished{job="j", instance="bad", rank="0"}'
        values: 0x9
      - series: 'otelprof_info{job="j", instance="done", rank="0", run_id="done"}'
        values: 1x9
      - series: 'otelprof_finished{job="j", instance="done", rank="0"}'
        values: 0x8 1
    alert_rule_test:
      - {alertname: OtelprofRankGone, eval_time: 13m, exp_alerts: []}
      - alertname: OtelprofRankGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "0", severity: critical}
            exp_annotations:
              summary: "j: rank 0 of run bad has not reported for 11m 0s, and did not finish."
              description: "No rank has reported losing a peer."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"
      - {alertname: OtelprofRankGone, eval_time: 50m, exp_alerts: []}

  - name: straggler
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad/0", rank="0", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/0", rank="0", step_name="train", phase="forward"}'
        values: 0+36x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/0", rank="0", step_name="train", phase="collective"}'
        values: 0+24x30
      - series: 'otelprof_info{job="j", instance="bad/1", rank="1", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/1", rank="1", step_name="train", phase="forward"}'
        values: 0+60x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/1", rank="1", step_name="train", phase="collective"}'
        values: 0+0x30
      - series: 'otelprof_info{job="j", instance="near/0", rank="0", run_id="near"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near/0", rank="0", step_name="train", phase="forward"}'
        values: 0+51x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near/0", rank="0", step_name="train", phase="collective"}'
        values: 0+9x30
      - series: 'otelprof_info{job="j", instance="near/1", rank="1", run_id="near"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near/1", rank="1", step_name="train", phase="forward"}'
        values: 0+60x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near/1", rank="1", step_name="train", phase="collective"}'
        values: 0+0x30
      - series: 'otelprof_info{job="j", instance="saving/0", rank="0", run_id="saving"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="saving/0", rank="0", step_name="train", phase="forward"}'
        values: 0+36x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="saving/0", rank="0", step_name="train", phase="checkpoint"}'
        values: 0+24x30
      - series: 'otelprof_info{job="j", instance="saving/1", rank="1", run_id="saving"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="saving/1", rank="1", step_name="train", phase="forward"}'
        values: 0+36x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="saving/1", rank="1", step_name="train", phase="collective"}'
        values: 0+24x30
    alert_rule_test:
      - {alertname: OtelprofStraggler, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofStraggler
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "1", severity: warning}
            exp_annotations:
              summary: "j: the other ranks of run bad spend 30% of their time waiting for rank 1."
              description: "No finding names a place."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=6#otelprofstraggler"
              runbook: "docs/runbook.md#otelprofstraggler"

  - name: straggler, seen only on the device
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad/0", rank="0", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/0", rank="0", step_name="train", phase="forward"}'
        values: 0+60x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/0", rank="0", step_name="train", phase="collective"}'
        values: 0x30
      - series: 'otelprof_gpu_step_seconds_total{job="j", instance="bad/0", rank="0", step_name="train"}'
        values: 0+5x30
      - series: 'otelprof_gpu_collective_seconds_total{job="j", instance="bad/0", rank="0", step_name="train"}'
        values: 0+2x30
      - series: 'otelprof_info{job="j", instance="bad/1", rank="1", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/1", rank="1", step_name="train", phase="forward"}'
        values: 0+60x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad/1", rank="1", step_name="train", phase="collective"}'
        values: 0x30
      - series: 'otelprof_gpu_step_seconds_total{job="j", instance="bad/1", rank="1", step_name="train"}'
        values: 0+5x30
      - series: 'otelprof_gpu_collective_seconds_total{job="j", instance="bad/1", rank="1", step_name="train"}'
        values: 0+0x30
    alert_rule_test:
      - {alertname: OtelprofStraggler, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofStraggler
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "1", severity: warning}
            exp_annotations:
              summary: "j: the other ranks of run bad spend 30% of their time waiting for rank 1."
              description: "No finding names a place."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=6#otelprofstraggler"
              runbook: "docs/runbook.md#otelprofstraggler"

  - name: starved for data
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad", rank="0", step_name="train", phase="forward"}'
        values: 0+30x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="bad", rank="0", step_name="train", phase="data"}'
        values: 0+30x30
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near", rank="0", step_name="train", phase="forward"}'
        values: 0+45x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="near", rank="0", step_name="train", phase="data"}'
        values: 0+15x30
      - series: 'otelprof_info{job="j", instance="warming_up", rank="0", run_id="warming_up"}'
        values: 1x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="warming_up", rank="0", step_name="train", phase="forward"}'
        values: 0+60x30
      - series: 'otelprof_phase_seconds_total{job="j", instance="warming_up", rank="0", step_name="train", phase="data"}'
        values: 0x3 900x26
    alert_rule_test:
      - {alertname: OtelprofStarvedForData, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofStarvedForData
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 spends 50% of its time waiting for the DataLoader."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=7#otelprofstarvedfordata"
              runbook: "docs/runbook.md#otelprofstarvedfordata"

  - name: recompiling
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x40
      - series: 'otelprof_compilations_total{job="j", instance="bad", rank="0"}'
        values: 0+1x40
      - series: 'otelprof_info{job="j", instance="warming_up", rank="0", run_id="warming_up"}'
        values: 1x40
      - series: 'otelprof_compilations_total{job="j", instance="warming_up", rank="0"}'
        values: 0+10x8 80x31
    alert_rule_test:
      - {alertname: OtelprofRecompiling, eval_time: 20m, exp_alerts: []}
      - alertname: OtelprofRecompiling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 keeps recompiling, 10 times in the last ten minutes."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=8#otelprofrecompiling"
              runbook: "docs/runbook.md#otelprofrecompiling"

  - name: device memory nearly full
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_memory_capacity_bytes{job="j", instance="bad", rank="0", device="cuda:0"}'
        values: 1000x20
      - series: 'otelprof_memory_peak_bytes{job="j", instance="bad", rank="0", device="cuda:0"}'
        values: 960x20
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near"}'
        values: 1x20
      - series: 'otelprof_memory_capacity_bytes{job="j", instance="near", rank="0", device="cuda:0"}'
        values: 1000x20
      - series: 'otelprof_memory_peak_bytes{job="j", instance="near", rank="0", device="cuda:0"}'
        values: 940x20
    alert_rule_test:
      - {alertname: OtelprofDeviceMemoryNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofDeviceMemoryNearlyFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 has filled 96% of a device's memory with tensors."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ops?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=9#otelprofdevicememorynearlyfull"
              runbook: "docs/runbook.md#otelprofdevicememorynearlyfull"

  - name: device memory growing
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x80
      - series: 'otelprof_memory_capacity_bytes{job="j", instance="bad", rank="0", device="cuda:0"}'
        values: 1000x80
      - series: 'otelprof_memory_allocated_bytes{job="j", instance="bad", rank="0", device="cuda:0"}'
        values: 460+2x80
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near"}'
        values: 1x80
      - series: 'otelprof_memory_capacity_bytes{job="j", instance="near", rank="0", device="cuda:0"}'
        values: 1000x80
      - series: 'otelprof_memory_allocated_bytes{job="j", instance="near", rank="0", device="cuda:0"}'
        values: 100+1x80
      - series: 'otelprof_info{job="j", instance="warming_up", rank="0", run_id="warming_up"}'
        values: 1x80
      - series: 'otelprof_memory_capacity_bytes{job="j", instance="warming_up", rank="0", device="cuda:0"}'
        values: 1000x80
      - series: 'otelprof_memory_allocated_bytes{job="j", instance="warming_up", rank="0", device="cuda:0"}'
        values: 100+100x8 900x71
    alert_rule_test:
      - {alertname: OtelprofDeviceMemoryGrowing, eval_time: 40m, exp_alerts: []}
      - alertname: OtelprofDeviceMemoryGrowing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 will fill a device in 3h 30m 0s at this rate."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ops?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=10#otelprofdevicememorygrowing"
              runbook: "docs/runbook.md#otelprofdevicememorygrowing"

  - name: out of memory
    interval: 1m
    input_series:
      - series: 'otelprof_step_number{job="j", instance="bad", rank="0"}'
        values: 1+1x30
      - series: 'otelprof_step_number{job="j", instance="long_ago", rank="0"}'
        values: 1+1x30
      - series: 'otelprof_info{job="j", instance="warming_up", rank="0", run_id="warming_up"}'
        values: 1x30
      - series: 'otelprof_step_number{job="j", instance="warming_up", rank="0"}'
        values: _x12 1+1x18
      - series: 'otelprof_out_of_memory_total{job="j", instance="warming_up", rank="0", device="cuda:0"}'
        values: 0x10 5x19
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_out_of_memory_total{job="j", instance="bad", rank="0", device="cuda:0"}'
        values: 0x14 1x15
      - series: 'otelprof_info{job="j", instance="long_ago", rank="0", run_id="long_ago"}'
        values: 1x30
      - series: 'otelprof_out_of_memory_total{job="j", instance="long_ago", rank="0", device="cuda:0"}'
        values: 0x1 1x28
    alert_rule_test:
      - {alertname: OtelprofOutOfMemory, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofOutOfMemory
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "0", device: "cuda:0", severity: warning}
            exp_annotations:
              summary: "j: rank 0 of run bad ran out of memory on cuda:0."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ops?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=11#otelprofoutofmemory"
              runbook: "docs/runbook.md#otelprofoutofmemory"

  - name: telemetry dropped
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x30
      - series: 'otelprof_dropped_total{job="j", instance="bad", rank="0", what="spans", reason="unreachable"}'
        values: 0+9x30
      - series: 'otelprof_info{job="j", instance="once", rank="0", run_id="once"}'
        values: 1x30
      - series: 'otelprof_dropped_total{job="j", instance="once", rank="0", what="spans", reason="unreachable"}'
        values: 0x3 900x26
      - series: 'otelprof_info{job="j", instance="by_design", rank="0", run_id="by_design"}'
        values: 1x30
      - series: 'otelprof_dropped_total{job="j", instance="by_design", rank="0", what="traces", reason="rate_limited"}'
        values: 0+9x30
    alert_rule_test:
      - {alertname: OtelprofTelemetryDropped, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofTelemetryDropped
        eval_time: 19m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, what: spans, reason: unreachable, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 is losing spans (unreachable)."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ops?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=15#otelproftelemetrydropped"
              runbook: "docs/runbook.md#otelproftelemetrydropped"

  - name: memory growing
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad0", rank="0", run_id="bad"}'
        values: 1x60
      - series: 'otelprof_finding{job="j", instance="bad0", rank="0", kind="memory_growth"}'
        values: 1x60
      - series: 'otelprof_info{job="j", instance="warming0", rank="0", run_id="warming"}'
        values: 1x60
      - series: 'otelprof_finding{job="j", instance="warming0", rank="0", kind="memory_growth"}'
        values: 1x10 0x49
    alert_rule_test:
      - {alertname: OtelprofMemoryGrowing, eval_time: 29m, exp_alerts: []}
      - alertname: OtelprofMemoryGrowing
        eval_time: 32m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "0", severity: warning}
            exp_annotations:
              summary: "j: the memory of rank 0 of run bad grows steadily."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ops?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=12#otelprofmemorygrowing"
              runbook: "docs/runbook.md#otelprofmemorygrowing"

  - name: host starved
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad0", rank="0", run_id="bad"}'
        values: 1x60
      - series: 'otelprof_host_wait_seconds_total{job="j", instance="bad0", rank="0", reason="core"}'
        values: 0+30x60
      - series: 'otelprof_info{job="j", instance="fine0", rank="0", run_id="fine"}'
        values: 1x60
      - series: 'otelprof_host_wait_seconds_total{job="j", instance="fine0", rank="0", reason="core"}'
        values: 0+6x60
    alert_rule_test:
      - {alertname: OtelprofHostStarved, eval_time: 15m, exp_alerts: []}
      - alertname: OtelprofHostStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, reason: core, severity: warning}
            exp_annotations:
              summary: "j: in run bad, rank 0 loses 50% of its time to the host (core)."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=13#otelprofhoststarved"
              runbook: "docs/runbook.md#otelprofhoststarved"

  - name: rank missing
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad0", rank="0", run_id="bad"}'
        values: 1x60
      - series: 'otelprof_info{job="j", instance="bad1", rank="1", run_id="bad"}'
        values: 1x60
      - series: 'otelprof_collectives_started_total{job="j", instance="bad0", rank="0", group="all"}'
        values: 1+10x9 101x20
      - series: 'otelprof_collectives_started_total{job="j", instance="bad1", rank="1", group="all"}'
        values: 0+10x9 100x20
      - series: 'otelprof_stalled{job="j", instance="bad0", rank="0"}'
        values: 0x10 1x19
      - series: 'otelprof_info{job="j", instance="moving0", rank="0", run_id="moving"}'
        values: 1x60
      - series: 'otelprof_info{job="j", instance="moving1", rank="1", run_id="moving"}'
        values: 1x60
      - series: 'otelprof_collectives_started_total{job="j", instance="moving0", rank="0", group="all"}'
        values: 5+10x30
      - series: 'otelprof_collectives_started_total{job="j", instance="moving1", rank="1", group="all"}'
        values: 0+10x30
      - series: 'otelprof_stalled{job="j", instance="moving0", rank="0"}'
        values: 0x30
    alert_rule_test:
      - {alertname: OtelprofRankMissing, eval_time: 14m, exp_alerts: []}
      - alertname: OtelprofRankMissing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "1", group: all, severity: warning}
            exp_annotations:
              summary: "j: run bad waits in a collective of group all that rank 1 has not joined."
              description: "No finding names a place."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=14#otelprofrankmissing"
              runbook: "docs/runbook.md#otelprofrankmissing"

  - name: slow first token, by default and against an objective
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="bad", rank="0", step_name="generate", le="2"}'
        values: 0x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="bad", rank="0", step_name="generate", le="3"}'
        values: 0+60x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="bad", rank="0", step_name="generate", le="+Inf"}'
        values: 0+60x20
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near"}'
        values: 1x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="near", rank="0", step_name="generate", le="0"}'
        values: 0x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="near", rank="0", step_name="generate", le="1"}'
        values: 0+60x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="j", instance="near", rank="0", step_name="generate", le="+Inf"}'
        values: 0+60x20
      - series: 'otelprof_info{job="serve_fastapi", instance="bad", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="serve_fastapi", instance="bad", rank="0", step_name="generate", le="0"}'
        values: 0x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="serve_fastapi", instance="bad", rank="0", step_name="generate", le="1"}'
        values: 0+60x20
      - series: 'otelprof_time_to_first_token_seconds_bucket{job="serve_fastapi", instance="bad", rank="0", step_name="generate", le="+Inf"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: OtelprofFirstTokenSlow, eval_time: 9m, exp_alerts: []}
      - alertname: OtelprofFirstTokenSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, step_name: generate, severity: warning}
            exp_annotations:
              summary: "j: one generate step in ten of run bad takes over 2.9s to its first token."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-serving?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=3#otelproffirsttokenslow"
              runbook: "docs/runbook.md#otelproffirsttokenslow"
          - exp_labels: {job: serve_fastapi, run_id: bad, step_name: generate, severity: warning}
            exp_annotations:
              summary: "serve_fastapi: one generate step in ten of run bad takes over 900ms to its first token."
              description: "Rank 0 has no finding of this kind."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-serving?var-job=serve_fastapi&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=3#otelproffirsttokenslow"
              runbook: "docs/runbook.md#otelproffirsttokenslow"

  - name: a rollout is slower than the runs before it, and a finding says where
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="old", rank="0", run_id="old", host="pod-a"}'
        values: 1x40
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="old", rank="0", step_name="infer"}'
        values: 0+10x40
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="old", rank="0", step_name="infer"}'
        values: 0+100x40
      - series: 'otelprof_info{job="j", instance="bad", rank="0", run_id="bad", host="pod-b"}'
        values: _x40 1x60
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="bad", rank="0", step_name="infer"}'
        values: _x40 0+30x60
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="bad", rank="0", step_name="infer"}'
        values: _x40 0+100x60
      - series: 'otelprof_finding_share{job="j", instance="bad", rank="0", kind="hot_code", subject="api.py in clean", site="api.py:7 in clean"}'
        values: _x40 0.6x60
      - series: 'otelprof_info{job="j", instance="near", rank="0", run_id="near", host="pod-c"}'
        values: _x40 1x60
      - series: 'otelprof_step_duration_seconds_sum{job="j", instance="near", rank="0", step_name="infer"}'
        values: _x40 0+12x60
      - series: 'otelprof_step_duration_seconds_count{job="j", instance="near", rank="0", step_name="infer"}'
        values: _x40 0+100x60
    alert_rule_test:
      - {alertname: OtelprofStepTimeRegressed, eval_time: 50m, exp_alerts: []}
      - alertname: OtelprofStepTimeRegressed
        eval_time: 95m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, step_name: infer, against: earlier_runs, severity: warning}
            exp_annotations:
              summary: "j: infer steps take 3.0 times as long in run bad as in the runs before it."
              description: "Rank 0 on pod-b has the finding hot_code (api.py in clean), at api.py:7 in clean."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-overview?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=1#otelprofsteptimeregressed"
              runbook: "docs/runbook.md#otelprofsteptimeregressed"

  - name: a rank that died is told from those that lost it
    interval: 1m
    input_series:
      # Rank 0 happened to report last before rank 1 did.
      - series: 'otelprof_info{job="j", instance="pushed/0", rank="0", run_id="pushed", host="pod-a"}'
        values: 1x8
      - series: 'otelprof_ended{job="j", instance="pushed/0", rank="0", how="lost_peer"}'
        values: _x8 1
      - series: 'otelprof_info{job="j", instance="pushed/1", rank="1", run_id="pushed", host="pod-b"}'
        values: 1x9
      - series: 'otelprof_ended{job="j", instance="pushed/1", rank="1", how="died", phase="data", site="a.py:3 in read"}'
        values: _x9 1
      - series: 'otelprof_info{job="j", instance="scraped/0", rank="0", run_id="scraped", host="pod-c"}'
        values: 1x9 stale
      - series: 'up{job="j", instance="scraped/0", how="terminated"}'
        values: _x10 0x20
      - series: 'otelprof_info{job="j", instance="scraped/1", rank="1", run_id="scraped", host="pod-d"}'
        values: 1x9 stale
      - series: 'up{job="j", instance="scraped/1", how="failed", site="a.py:9 in parse"}'
        values: _x10 0x20
      # The whole pod of rank 1 has gone.
      - series: 'otelprof_info{job="j", instance="evicted/0", rank="0", run_id="evicted", host="pod-e"}'
        values: 1x9
      - series: 'otelprof_ended{job="j", instance="evicted/0", rank="0", how="lost_peer"}'
        values: _x9 1
      - series: 'otelprof_info{job="j", instance="evicted/1", rank="1", run_id="evicted", host="pod-f"}'
        values: 1x9
      # Its launcher started it again.
      - series: 'otelprof_info{job="j", instance="restarted/a", rank="0", run_id="restarted", host="pod-g"}'
        values: 1x9
      - series: 'otelprof_ended{job="j", instance="restarted/a", rank="0", how="died"}'
        values: _x9 1
      - series: 'otelprof_info{job="j", instance="restarted/b", rank="0", run_id="restarted", host="pod-g"}'
        values: _x10 1x20
    alert_rule_test:
      - {alertname: OtelprofRankGone, eval_time: 10m, exp_alerts: []}
      - alertname: OtelprofRankGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, run_id: pushed, rank: "1", host: pod-b, how: died, phase: data, site: "a.py:3 in read", severity: critical}
            exp_annotations:
              summary: "j: rank 1 of run pushed on pod-b died in the data phase, at a.py:3 in read."
              description: "Ranks that only lost a peer or were told to stop: 1."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=pushed"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"
          - exp_labels: {job: j, run_id: scraped, rank: "1", host: pod-d, how: failed, site: "a.py:9 in parse", severity: critical}
            exp_annotations:
              summary: "j: rank 1 of run scraped on pod-d failed, at a.py:9 in parse."
              description: "Ranks that only lost a peer or were told to stop: 1."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=scraped"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"
          - exp_labels: {job: j, run_id: evicted, rank: "1", host: pod-f, severity: critical}
            exp_annotations:
              summary: "j: rank 1 of run evicted on pod-f has not reported for 11m 0s, and did not finish."
              description: "Ranks that only lost a peer or were told to stop: 1."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=evicted"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=5#otelprofrankgone"
              runbook: "docs/runbook.md#otelprofrankgone"

  - name: rank 0 waits for rank 1, which waits in another group for rank 2
    interval: 1m
    input_series:
      - series: 'otelprof_info{job="j", instance="bad/0", rank="0", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="bad/0", rank="0"}'
        values: 1x20
      - series: 'otelprof_group_collectives_total{job="j", instance="bad/0", rank="0", group="1", description="dp"}'
        values: 9x20
      - series: 'otelprof_info{job="j", instance="bad/1", rank="1", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="bad/1", rank="1"}'
        values: 1x20
      - series: 'otelprof_group_collectives_total{job="j", instance="bad/1", rank="1", group="1", description="dp"}'
        values: 8x20
      - series: 'otelprof_group_collectives_total{job="j", instance="bad/1", rank="1", group="2", description="tp"}'
        values: 5x20
      - series: 'otelprof_info{job="j", instance="bad/2", rank="2", run_id="bad"}'
        values: 1x20
      - series: 'otelprof_stalled{job="j", instance="bad/2", rank="2"}'
        values: 1x20
      - series: 'otelprof_group_collectives_total{job="j", instance="bad/2", rank="2", group="2", description="tp"}'
        values: 4x20
    alert_rule_test:
      - alertname: OtelprofRankMissing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, run_id: bad, rank: "2", group: "2", description: tp, severity: warning}
            exp_annotations:
              summary: "j: run bad waits in a collective of group 2 (tp) that rank 2 has not joined."
              description: "No finding names a place."
              dashboard_url: "http://127.0.0.1:3000/d/otelprof-ranks?var-job=j&var-run=bad"
              runbook_url: "http://127.0.0.1:3000/d/otelprof-runbook?viewPanel=14#otelprofrankmissing"
              runbook: "docs/runbook.md#otelprofrankmissing"
