# Prometheus alert rules. A pool is one job. The chart narrows each matcher on the job to its own release.
# Only a leader has the pool's gauges, and its followers report 0, so the rules take their sum or their maximum.
groups:
  - name: skein
    rules:
      - alert: SkeinCoordinatorDown
        expr: |
          max by (namespace, job) (max_over_time(skein_coordinator_ready{job!=""}[6h]))
            unless on (namespace, job) skein_coordinator_ready{job!=""}
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: No coordinator of {{ $labels.job }} answers.
          description: No request is served. Look at the pods' events and at the end of their logs.

      - alert: SkeinNoLeader
        expr: max by (namespace, job) (skein_coordinator_leads{job!=""}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No coordinator of {{ $labels.job }} leads.
          description: Requests wait, and then fail. A new leader needs the state store, so see whether that answers.

      - alert: SkeinCoordinatorNotReady
        expr: |
          skein_coordinator_ready{job!=""} == 0
            and on (namespace, job) skein_coordinator_ready{job!=""} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The coordinator {{ $labels.instance }} of {{ $labels.job }} has not been ready for 15 minutes.
          description: Others serve. Its /readyz says whether it cannot reach the leader, or disagrees with it.

      - alert: SkeinNoPipeline
        expr: |
          max by (namespace, job) (skein_coordinator_ready{job!=""}) == 0
            unless max by (namespace, job) (skein_coordinator_leads{job!=""}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No pipeline of {{ $labels.job }} holds a whole model.
          description: Requests wait, and then fail. `skein status` says what is missing.

      - alert: SkeinModelNotServed
        expr: |
          max by (namespace, job, model) (skein_model_serving{job!=""}) == 0
            and on (namespace, job) skein_coordinator_ready{job!=""} == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: No pipeline of {{ $labels.job }} holds the model {{ $labels.model }}.
          description: Its requests wait, and then fail, while other models serve. `skein status` says what is missing.

      - alert: SkeinRequestsFail
        expr: |
          sum by (namespace, job) (rate(skein_requests_total{job!="", outcome=~"failed|refused"}[5m]))
            / sum by (namespace, job) (rate(skein_requests_total{job!=""}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail or are refused."
          description: The coordinator logs the cause of each. If the queue is full, add workers.

      - alert: SkeinQueueBacklog
        expr: sum by (namespace, job) (skein_queued_requests{job!=""}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests to {{ $labels.job }} have had to wait for a slot for ten minutes.
          description: Add workers, or raise --slots if their memory allows.

      - alert: SkeinSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(skein_time_to_first_token_seconds_bucket{job!=""}[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty to {{ $labels.job }} waits over five seconds for its first token.
          description: See whether they wait for a slot, or whether one stage is always busy.

      - alert: SkeinFailovers
        expr: sum by (namespace, job) (increase(skein_failovers_total{job!=""}[15m])) > 3
        labels: { severity: warning }
        annotations:
          summary: Pipelines of {{ $labels.job }} keep failing.
          description: Streams survive, but pause each time. The live view's events name the workers at fault.

      - alert: SkeinWorkerNotReady
        expr: skein_worker_ready{job!=""} == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The worker {{ $labels.instance }} of {{ $labels.job }} has not been ready for 15 minutes.
          description: Its /readyz says whether it is loading, or cannot join the coordinator.
