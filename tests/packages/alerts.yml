# Each alert is silent until its time, and then fires. Run with `promtool test rules`.
rule_files: [../../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pointsman"}', values: 1x9 0x300}
      - {series: 'up{job="other"}', values: 0x300}
    alert_rule_test:
      - {alertname: PointsmanDown, eval_time: 11m}
      - alertname: PointsmanDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: pointsman}
            exp_annotations: {summary: "The agent does not answer."}

  - interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    alert_rule_test:
      - {alertname: PointsmanDown, eval_time: 1m}
      - alertname: PointsmanDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: pointsman}
            exp_annotations: {summary: "The agent does not answer."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_store_failing', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanStoreFailing, eval_time: 10m}
      - alertname: PointsmanStoreFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The state file cannot be written, so no work starts."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_reload_failed', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanReloadFailed, eval_time: 14m}
      - alertname: PointsmanReloadFailed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The configuration was refused, and the next start would fail."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_paused', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanPaused, eval_time: 249m}
      - alertname: PointsmanPaused
        eval_time: 250m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The agent has been paused for hours."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_cloud_reachable{lane="nodes"}', values: 1x9 0x300}
      - {series: 'pointsman_cloud_reachable{lane="routers"}', values: 1x300}
    alert_rule_test:
      - {alertname: PointsmanCloudUnreachable, eval_time: 14m}
      - alertname: PointsmanCloudUnreachable
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, lane: nodes}
            exp_annotations: {summary: "The nodes cannot be read from the cloud."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_api_errors_total{service="compute"}', values: 0+3x60}
      - {series: 'pointsman_api_duration_seconds_count{service="compute"}', values: 0+10x60}
      - {series: 'pointsman_api_errors_total{service="network"}', values: 0+1x60}
      - {series: 'pointsman_api_duration_seconds_count{service="network"}', values: 0+10x60}
    alert_rule_test:
      - {alertname: PointsmanApiErrors, eval_time: 10m}
      - alertname: PointsmanApiErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, service: compute}
            exp_annotations: {summary: "Over a fifth of the calls to compute fail."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_queue_depth{lane="nodes"}', values: 7x9 8x300}
      - {series: 'pointsman_queue_size{lane="nodes"}', values: 8x300}
    alert_rule_test:
      - {alertname: PointsmanQueueFull, eval_time: 39m}
      - alertname: PointsmanQueueFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, lane: nodes}
            exp_annotations: {summary: "The queue for nodes is full, and requests are refused."}

  - interval: 1m
    input_series:
      - {series: pointsman_gate_full, values: 0x9 1x4 0x10}
    alert_rule_test:
      - {alertname: PointsmanGateFull, eval_time: 9m}
      - alertname: PointsmanGateFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The gate is full, or has refused a caller for want of room or time."}
      - {alertname: PointsmanGateFull, eval_time: 15m}

  - interval: 1m
    input_series:
      - {series: 'pointsman_oldest_job_age_seconds{lane="nodes"}', values: 0+60x300}
    alert_rule_test:
      - {alertname: PointsmanJobOverdue, eval_time: 245m}
      - alertname: PointsmanJobOverdue
        eval_time: 246m
        exp_alerts:
          - exp_labels: {severity: warning, lane: nodes}
            exp_annotations: {summary: "A job for nodes is over four hours old."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_breaker_open{lane="routers"}', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanBreakerOpen, eval_time: 10m}
      - alertname: PointsmanBreakerOpen
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, lane: routers}
            exp_annotations: {summary: "Many routers failed together, and repairs have halted."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_conductor_jammed', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanConductorJammed, eval_time: 14m}
      - alertname: PointsmanConductorJammed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The conductor is idle and refuses all work."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_conductors_down{kind="dead_conductor"}', values: 0x9 1x300}
      - {series: 'pointsman_reading_stale', values: 0x9 1x300}
    alert_rule_test:
      - {alertname: PointsmanConductorDown, eval_time: 11m}
      - alertname: PointsmanConductorDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, kind: dead_conductor}
            exp_annotations: {summary: "A conductor is dead or not registered."}
      - {alertname: PointsmanReadingStale, eval_time: 14m}
      - alertname: PointsmanReadingStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "The cloud's answer is overdue, so the other metrics are out of date."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_routers_unwell{cause="guest_panic"}', values: 0x9 1x60}
      - {series: 'pointsman_routers_unwell{cause="port_held"}', values: 0x70}
    alert_rule_test:
      - {alertname: PointsmanRoutersUnwell, eval_time: 14m}
      - alertname: PointsmanRoutersUnwell
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, cause: guest_panic}
            exp_annotations: {summary: "Routers need attention: 1 with the cause guest_panic."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_lease_held{group="edge",instance="a"}', values: "1x9 0x10"}
      - {series: 'pointsman_lease_held{group="edge",instance="b"}', values: "0x20"}
    alert_rule_test:
      - {alertname: PointsmanLeaseUnheld, eval_time: 14m}
      - alertname: PointsmanLeaseUnheld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, group: edge}
            exp_annotations: {summary: "No agent keeps the routers of group edge."}

  - interval: 1m
    input_series:
      - {series: pointsman_notify_failing, values: 0x9 1x60}
    alert_rule_test:
      - {alertname: PointsmanNotifyFailing, eval_time: 24m}
      - alertname: PointsmanNotifyFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A receiver does not take its notifications."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_nodes_unwell{cause="bmc_login"}', values: 0x4 2x30}
    alert_rule_test:
      - {alertname: PointsmanNodesUnwell, eval_time: 19m}
      - alertname: PointsmanNodesUnwell
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, cause: bmc_login}
            exp_annotations: {summary: "Nodes need attention: 2 with the cause bmc_login."}

  - interval: 1m
    input_series:
      - {series: 'pointsman_attention{kind="backlog",cause=""}', values: 0x9 1x60}
      - {series: 'pointsman_attention{kind="failed",cause="bmc_login"}', values: 1x70}
      - {series: 'pointsman_attention{kind="jammed",cause=""}', values: 1x70}
      - {series: 'pointsman_attention{kind="unreachable",cause=""}', values: 1x70}
      - {series: pointsman_cloud_reachable, values: 0x70}
    alert_rule_test:
      - {alertname: PointsmanNeedsAttention, eval_time: 14m}
      - alertname: PointsmanNeedsAttention
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, kind: backlog}
            exp_annotations: {summary: "Something needs attention: 1 of kind backlog."}
