groups:
  - name: tasktap
    rules:
      - alert: TasktapDown
        # Whatever the scrape job is called: a target that has served these metrics, and now fails.
        expr: up == 0 and on (job, instance) last_over_time(tasktap_build_info[1d])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "tasktap on {{ $labels.instance }} does not answer."

      - alert: TasktapSourceDown
        expr: tasktap_source_up == 0 unless tasktap_source_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} on {{ $labels.instance }} is not being read. /health says why."

      - alert: TasktapStall
        expr: tasktap_device_stall_suspect == 1
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} on {{ $labels.instance }} holds up its job. `tasktap status` says why."

      - alert: TasktapStallPersists
        expr: tasktap_device_stall_suspect == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Device {{ $labels.device }} on {{ $labels.instance }} has held up its job for over 5 minutes."

      - alert: TasktapStraggler
        expr: tasktap_device_slowdown_ratio > 1
        labels: {severity: warning}
        annotations:
          summary: "Kernels take {{ $value | humanize }} times as long on device {{ $labels.device }} of {{ $labels.instance }} as on its peers."

      - alert: TasktapTaskStuck
        # Not waits, which may rightly last as long as a job. After a declared pause the time starts afresh.
        expr: >-
          tasktap_oldest_open_task_age_seconds{kind!="sync"} > 300
          unless ignoring (kind) max_over_time(tasktap_device_pause_expected[5m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} task on device {{ $labels.device }} of {{ $labels.instance }} has run for {{ $value | humanizeDuration }}."

      - alert: TasktapLosingData
        # Longer than the window, so that a single gap, such as a killed job's, does not fire it.
        expr: increase(tasktap_gaps_total{stage!~"recorder|bridge|watcher"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing data of device {{ $labels.device }} at the {{ $labels.stage }}."

      - alert: TasktapObserverLosingData
        expr: increase(tasktap_gaps_total{stage=~"recorder|bridge|watcher"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} on {{ $labels.instance }} lost data in the last 5 minutes."

      - alert: TasktapObserverFailing
        expr: tasktap_observer_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.observer }} on {{ $labels.instance }} is failing. /health says why."

      - alert: TasktapFallingBehind
        expr: tasktap_ring_fill_ratio > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The ring of device {{ $labels.device }} on {{ $labels.instance }} is over half full. Add workers."

      - alert: TasktapProcessFailing
        expr: increase(tasktap_restarts_total[15m]) > 5 or tasktap_failed_processes > 0
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} process on {{ $labels.instance }} is in a crash loop. `tasktap status` says why."

      - alert: TasktapRestarting
        expr: changes(tasktap_start_time_seconds[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "tasktap on {{ $labels.instance }} keeps restarting."

      - alert: TasktapChannelErrors
        expr: increase(tasktap_channel_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A channel on {{ $labels.instance }} has been lost ({{ $labels.outcome }}), so a device or job is not seen."
