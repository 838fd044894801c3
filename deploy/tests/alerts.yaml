# For `promtool test rules`. Each alert fires for the pool `sick`, neither too early nor for the pool `well`.
rule_files: [../helm/skein/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'skein_coordinator_ready{job="sick"}', values: 1x4 stale }
      - { series: 'skein_coordinator_ready{job="well", instance="old"}', values: 1x4 stale }
      - { series: 'skein_coordinator_ready{job="well", instance="new"}', values: _x6 1x30 }
    promql_expr_test:
      - { eval_time: 7m, expr: 'ALERTS{alertname="SkeinCoordinatorDown", alertstate="firing"}' }
      - eval_time: 9m
        expr: count by (job) (ALERTS{alertname="SkeinCoordinatorDown", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_coordinator_leads{job="sick", instance="a"}', values: 1 0x30 }
      - { series: 'skein_coordinator_leads{job="sick", instance="b"}', values: 0x30 }
      - { series: 'skein_coordinator_ready{job="sick", instance="a"}', values: 1 0x30 }
      - { series: 'skein_coordinator_leads{job="well", instance="a"}', values: 1 0x30 }
      - { series: 'skein_coordinator_leads{job="well", instance="b"}', values: 0 0 1x30 }
    promql_expr_test:
      - { eval_time: 2m, expr: 'ALERTS{alertstate="firing"}' }
      - eval_time: 20m
        expr: count by (job, alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{job="sick", alertname="SkeinNoLeader"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_coordinator_ready{job="sick", instance="a"}', values: 1x30 }
      - { series: 'skein_coordinator_ready{job="sick", instance="b"}', values: 0x30 }
      - { series: 'skein_coordinator_ready{job="well", instance="a"}', values: 1x30 }
      - { series: 'skein_coordinator_ready{job="well", instance="b"}', values: 0x10 1x20 }
    promql_expr_test:
      - { eval_time: 14m, expr: 'ALERTS{alertstate="firing"}' }
      - eval_time: 16m
        expr: count by (job, instance, alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{job="sick", instance="b", alertname="SkeinCoordinatorNotReady"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_coordinator_ready{job="sick", instance="a"}', values: 1x30 }
      - { series: 'skein_coordinator_ready{job="sick", instance="b"}', values: 1x30 }
      - { series: 'skein_model_serving{job="sick", instance="a", model="chat"}', values: 1x30 }
      - { series: 'skein_model_serving{job="sick", instance="a", model="code"}', values: 0x5 stale }
      - { series: 'skein_model_serving{job="sick", instance="b", model="code"}', values: _x6 0x24 }
      - { series: 'skein_coordinator_ready{job="well"}', values: 1x30 }
      - { series: 'skein_model_serving{job="well", model="code"}', values: 0x7 1x23 }
    promql_expr_test:
      - { eval_time: 9m, expr: 'ALERTS{alertstate="firing"}' }
      - eval_time: 11m
        expr: count by (job, model, alertname) (ALERTS{alertstate="firing"})
        exp_samples: [{ labels: '{job="sick", model="code", alertname="SkeinModelNotServed"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_coordinator_ready{job="sick"}', values: 1 0x30 }
      - { series: 'skein_coordinator_leads{job="sick"}', values: 1x30 }
      - { series: 'skein_coordinator_ready{job="well", instance="a"}', values: 0x3 1x30 }
      - { series: 'skein_coordinator_ready{job="well", instance="b"}', values: 0x30 }
    promql_expr_test:
      - { eval_time: 5m, expr: 'ALERTS{alertname="SkeinNoPipeline", alertstate="firing"}' }
      - eval_time: 7m
        expr: count by (job) (ALERTS{alertname="SkeinNoPipeline", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_requests_total{job="sick", outcome="completed"}', values: 0+90x30 }
      - { series: 'skein_requests_total{job="sick", outcome="failed"}', values: 0+5x30 }
      - { series: 'skein_requests_total{job="sick", outcome="refused"}', values: 0+5x30 }
      - { series: 'skein_requests_total{job="well", outcome="cancelled"}', values: 0+99x30 }
      - { series: 'skein_requests_total{job="well", outcome="failed"}', values: 0+1x30 }
    promql_expr_test:
      - { eval_time: 4m, expr: 'ALERTS{alertname="SkeinRequestsFail", alertstate="firing"}' }
      - eval_time: 8m
        expr: count by (job) (ALERTS{alertname="SkeinRequestsFail", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_queued_requests{job="sick", instance="a"}', values: 3x5 0x25 }
      - { series: 'skein_queued_requests{job="sick", instance="b"}', values: 0x5 3x25 }
      - { series: 'skein_queued_requests{job="well"}', values: 50x7 0 50x7 }
    promql_expr_test:
      - { eval_time: 9m, expr: 'ALERTS{alertname="SkeinQueueBacklog", alertstate="firing"}' }
      - eval_time: 11m
        expr: count by (job) (ALERTS{alertname="SkeinQueueBacklog", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_time_to_first_token_seconds_bucket{job="sick", le="4.096"}', values: 0+80x30 }
      - { series: 'skein_time_to_first_token_seconds_bucket{job="sick", le="8.192"}', values: 0+100x30 }
      - { series: 'skein_time_to_first_token_seconds_bucket{job="sick", le="+Inf"}', values: 0+100x30 }
      - { series: 'skein_time_to_first_token_seconds_bucket{job="well", le="4.096"}', values: 0+99x30 }
      - { series: 'skein_time_to_first_token_seconds_bucket{job="well", le="8.192"}', values: 0+100x30 }
      - { series: 'skein_time_to_first_token_seconds_bucket{job="well", le="+Inf"}', values: 0+100x30 }
    promql_expr_test:
      - { eval_time: 9m, expr: 'ALERTS{alertname="SkeinSlowFirstToken", alertstate="firing"}' }
      - eval_time: 13m
        expr: count by (job) (ALERTS{alertname="SkeinSlowFirstToken", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_failovers_total{job="sick"}', values: 0x5 1+1x10 }
      - { series: 'skein_failovers_total{job="well"}', values: 0x5 1x10 }
    promql_expr_test:
      - { eval_time: 7m, expr: 'ALERTS{alertname="SkeinFailovers", alertstate="firing"}' }
      - eval_time: 12m
        expr: count by (job) (ALERTS{alertname="SkeinFailovers", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]

  - interval: 1m
    input_series:
      - { series: 'skein_worker_ready{job="sick", instance="a"}', values: 0x30 }
      - { series: 'skein_worker_ready{job="well", instance="b"}', values: 0x10 1x20 }
    promql_expr_test:
      - { eval_time: 14m, expr: 'ALERTS{alertname="SkeinWorkerNotReady", alertstate="firing"}' }
      - eval_time: 16m
        expr: count by (job) (ALERTS{alertname="SkeinWorkerNotReady", alertstate="firing"})
        exp_samples: [{ labels: '{job="sick"}', value: 1 }]
