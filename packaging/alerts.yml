# Prometheus alert rules for pointsman. They expect a scrape job named "pointsman".
# docs/operating.md has a runbook entry for each.
groups:
  - name: pointsman
    rules:
      - alert: PointsmanDown
        expr: up{job="pointsman"} == 0 or absent(up{job="pointsman"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent does not answer."

      - alert: PointsmanStoreFailing
        expr: pointsman_store_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The state file cannot be written, so no work starts."

      - alert: PointsmanReloadFailed
        expr: pointsman_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The configuration was refused, and the next start would fail."

      - alert: PointsmanPaused
        expr: pointsman_paused == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "The agent has been paused for hours."

      - alert: PointsmanLeaseUnheld
        expr: max by (group) (pointsman_lease_held) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No agent keeps the routers of group {{ $labels.group }}."

      - alert: PointsmanCloudUnreachable
        expr: pointsman_cloud_reachable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.lane }} cannot be read from the cloud."

      - alert: PointsmanApiErrors
        expr: rate(pointsman_api_errors_total[10m]) / rate(pointsman_api_duration_seconds_count[10m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of the calls to {{ $labels.service }} fail."

      - alert: PointsmanQueueFull
        expr: pointsman_queue_depth >= pointsman_queue_size
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The queue for {{ $labels.lane }} is full, and requests are refused."

      - alert: PointsmanGateFull
        expr: pointsman_gate_full == 1
        labels: {severity: warning}
        annotations:
          summary: "The gate is full, or has refused a caller for want of room or time."

      - alert: PointsmanJobOverdue
        expr: pointsman_oldest_job_age_seconds > 4 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job for {{ $labels.lane }} is over four hours old."

      - alert: PointsmanBreakerOpen
        expr: pointsman_breaker_open == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Many {{ $labels.lane }} failed together, and repairs have halted."

      - alert: PointsmanConductorJammed
        expr: pointsman_conductor_jammed == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The conductor is idle and refuses all work."

      - alert: PointsmanConductorDown
        expr: pointsman_conductors_down > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A conductor is dead or not registered."

      - alert: PointsmanReadingStale
        expr: pointsman_reading_stale > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The cloud's answer is overdue, so the other metrics are out of date."

      - alert: PointsmanNodesUnwell
        expr: pointsman_nodes_unwell > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes need attention: {{ $value }} with the cause {{ $labels.cause }}."

      - alert: PointsmanNotifyFailing
        expr: pointsman_notify_failing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A receiver does not take its notifications."

      - alert: PointsmanRoutersUnwell
        expr: pointsman_routers_unwell > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Routers need attention: {{ $value }} with the cause {{ $labels.cause }}."

      # All that has no alert of its own above.
      - alert: PointsmanNeedsAttention
        expr: >-
          pointsman_attention{cause="",
          kind!~"store|reload|notify|stale|breaker|gate_full|jammed|dead_conductor|no_conductor|unreachable|blind"} > 0
          or (pointsman_attention{kind=~"unreachable|blind"} > 0 unless on (instance) pointsman_cloud_reachable == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Something needs attention: {{ $value }} of kind {{ $labels.kind }}."
