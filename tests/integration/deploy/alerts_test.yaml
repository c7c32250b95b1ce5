# For `promtool test rules`. Host a has each trouble, and the others only what resembles it.
rule_files: [../../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="x",instance="a"}', values: 1x5 0x30}
      - {series: 'tasktap_build_info{job="x",instance="a",version="1"}', values: 1x5 stale}
      - {series: 'up{job="x",instance="blip"}', values: 1x28 0 0 1}
      - {series: 'tasktap_build_info{job="x",instance="blip",version="1"}', values: 1x28}
      - {series: 'up{job="node",instance="another-exporter"}', values: 0x35}
    alert_rule_test:
      - eval_time: 30m
        alertname: TasktapDown
        exp_alerts:
          - exp_labels: {severity: warning, job: x, instance: a}
            exp_annotations: {summary: tasktap on a does not answer.}

  - interval: 1m
    input_series:
      - {series: 'tasktap_source_up{instance="a",device="0"}', values: 1 0x5 1}
      - {series: 'tasktap_source_paused{instance="a",device="0"}', values: 0x7}
      - {series: 'tasktap_source_up{instance="paused",device="0"}', values: 0x7}
      - {series: 'tasktap_source_paused{instance="paused",device="0"}', values: 1x7}
    alert_rule_test:
      - {eval_time: 2m, alertname: TasktapSourceDown}
      - eval_time: 4m
        alertname: TasktapSourceDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "0"}
            exp_annotations: {summary: Device 0 on a is not being read. /health says why.}
      - {eval_time: 7m, alertname: TasktapSourceDown}

  - interval: 1m
    input_series:
      - {series: 'tasktap_oldest_open_task_age_seconds{instance="a",device="3",kind="communication"}', values: 0+60x6 0}
      - {series: 'tasktap_oldest_open_task_age_seconds{instance="waiting",device="3",kind="sync"}', values: 0+60x7}
    alert_rule_test:
      - {eval_time: 5m, alertname: TasktapTaskStuck}
      - eval_time: 6m
        alertname: TasktapTaskStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "3", kind: communication}
            exp_annotations: {summary: A communication task on device 3 of a has run for 6m 0s.}
      - {eval_time: 7m, alertname: TasktapTaskStuck}

  - interval: 1m
    input_series:
      - {series: 'tasktap_gaps_total{instance="a",device="1",stage="ring"}', values: 0+1x20}
      - {series: 'tasktap_gaps_total{instance="once",device="1",stage="source"}', values: 0x9 1x10}
      - {series: 'tasktap_ring_fill_ratio{instance="a",device="1"}', values: 0.9x20}
      - {series: 'tasktap_ring_fill_ratio{instance="burst",device="1"}', values: 0x9 0.9x2 0x8}
    alert_rule_test:
      - eval_time: 12m
        alertname: TasktapLosingData
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "1", stage: ring}
            exp_annotations: {summary: a keeps losing data of device 1 at the ring.}
      - eval_time: 12m
        alertname: TasktapFallingBehind
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "1"}
            exp_annotations: {summary: The ring of device 1 on a is over half full. Add workers.}

  - interval: 1m
    input_series:
      - {series: 'tasktap_restarts_total{instance="a",role="worker"}', values: 0+1x10}
      - {series: 'tasktap_failed_processes{instance="a",role="producer"}', values: 1x10}
      - {series: 'tasktap_restarts_total{instance="once",role="worker"}', values: 0x4 1x5}
      - {series: 'tasktap_failed_processes{instance="once",role="worker"}', values: 0x10}
      - {series: 'tasktap_start_time_seconds{instance="a"}', values: 100+60x10}
      - {series: 'tasktap_start_time_seconds{instance="upgraded"}', values: 100x4 400x5}
      - {series: 'tasktap_channel_errors_total{instance="a",outcome="refused"}', values: 0x4 1x5}
      - {series: 'tasktap_channel_errors_total{instance="long-ago",outcome="refused"}', values: 7x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: TasktapProcessFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, role: worker}
            exp_annotations: {summary: A worker process on a is in a crash loop. `tasktap status` says why.}
          - exp_labels: {severity: warning, instance: a, role: producer}
            exp_annotations: {summary: A producer process on a is in a crash loop. `tasktap status` says why.}
      - eval_time: 10m
        alertname: TasktapRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: tasktap on a keeps restarting.}
      - eval_time: 10m
        alertname: TasktapChannelErrors
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, outcome: refused}
            exp_annotations: {summary: "A channel on a has been lost (refused), so a device or job is not seen."}

  - interval: 1m
    input_series:
      - {series: 'tasktap_device_stall_suspect{instance="a",device="3"}', values: 0 1x7 0}
      - {series: 'tasktap_device_stall_suspect{instance="a",device="4"}', values: 0x9}
      - {series: 'tasktap_device_slowdown_ratio{instance="a",device="3"}', values: 1x9}
      - {series: 'tasktap_device_slowdown_ratio{instance="a",device="5"}', values: 1 1.3x7 1}
    alert_rule_test:
      - eval_time: 1m
        alertname: TasktapStall
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "3"}
            exp_annotations: {summary: Device 3 on a holds up its job. `tasktap status` says why.}
      - {eval_time: 5m, alertname: TasktapStallPersists}
      - eval_time: 6m
        alertname: TasktapStallPersists
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: "3"}
            exp_annotations: {summary: Device 3 on a has held up its job for over 5 minutes.}
      - eval_time: 1m
        alertname: TasktapStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "5"}
            exp_annotations: {summary: Kernels take 1.3 times as long on device 5 of a as on its peers.}
      - {eval_time: 9m, alertname: TasktapStall}
      - {eval_time: 9m, alertname: TasktapStraggler}

  - interval: 1m
    input_series:
      - {series: 'tasktap_oldest_open_task_age_seconds{instance="a",device="2",kind="communication"}', values: 0+60x20}
      - {series: 'tasktap_device_pause_expected{instance="a",device="2"}', values: 1x10 0x9}
      - {series: 'tasktap_device_pause_expected{instance="a",device="3"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TasktapTaskStuck}
      - {eval_time: 14m, alertname: TasktapTaskStuck}
      - eval_time: 16m
        alertname: TasktapTaskStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: "2", kind: communication}
            exp_annotations: {summary: A communication task on device 2 of a has run for 16m 0s.}

  # The disk of host a is full from minute 3 to minute 20.
  - interval: 1m
    input_series:
      - {series: 'tasktap_gaps_total{instance="a",stage="recorder"}', values: 0x2 6+6x17 108x10}
      - {series: 'tasktap_observer_up{instance="a",observer="recorder"}', values: 1x2 0x17 1x10}
      - {series: 'tasktap_gaps_total{instance="killed-job",device="1",stage="source"}', values: 0x2 1x28}
      - {series: 'tasktap_observer_up{instance="reconnected",observer="bridge"}', values: 1x3 0 1x26}
    alert_rule_test:
      - {eval_time: 2m, alertname: TasktapObserverLosingData}
      - eval_time: 3m
        alertname: TasktapObserverLosingData
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stage: recorder}
            exp_annotations: {summary: The recorder on a lost data in the last 5 minutes.}
      - eval_time: 4m
        alertname: TasktapObserverFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, observer: recorder}
            exp_annotations: {summary: The recorder on a is failing. /health says why.}
      - {eval_time: 18m, alertname: TasktapLosingData}
      - {eval_time: 21m, alertname: TasktapObserverFailing}
      - {eval_time: 26m, alertname: TasktapObserverLosingData}
