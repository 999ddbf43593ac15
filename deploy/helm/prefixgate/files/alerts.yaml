# Prometheus alert rules. Each keeps `job`, so that two fleets alert apart.
groups:
  - name: prefixgate
    rules:
      - alert: PrefixgateNoWorkers
        expr: max by (job) (prefixgate_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is in service, so every request gets 503.
          description: "`prefixgate status` gives the cause for each worker."

      - alert: PrefixgateModelDown
        expr: max by (job, model) (prefixgate_model_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.model }} is in service.
          description: "`prefixgate status` gives the cause for each worker."

      - alert: PrefixgateErrors
        expr: |
          sum by (job, model) (rate(prefixgate_requests_total{outcome="error"}[5m]))
            / sum by (job, model) (rate(prefixgate_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: "`prefixgate stats --by outcome,worker` shows where."

      - alert: PrefixgateWorkerDown
        expr: max by (job, worker) (prefixgate_worker_up) == 0
        for: 20m  # A new pod counts as down while it loads its model.
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is out of service.
          description: "`prefixgate status` gives the cause."

      - alert: PrefixgateOverloaded
        expr: |
          sum by (job, model) (rate(prefixgate_held_seconds_bucket{le=~"2|2.0"}[5m]))
            / sum by (job, model) (rate(prefixgate_held_seconds_count[5m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the requests for {{ $labels.model }} are held for over 2 s.
          description: The fleet is past its knee. `prefixgate simulate` tells how many workers it needs.

      - alert: PrefixgateHitsBelowPrediction
        expr: |
          (
            sum by (job, model) (rate(prefixgate_tokens_total{kind="predicted"}[15m]))
              - sum by (job, model) (rate(prefixgate_tokens_total{kind="cached"}[15m]))
          ) / sum by (job, model) (rate(prefixgate_tokens_total{kind="prompt"}[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} report far fewer cached tokens than were predicted.
          description: They report no cached counts, have smaller caches than believed, or get traffic from elsewhere.

      - alert: PrefixgateRoutingDoubts
        expr: |
          sum by (job, model) (rate(prefixgate_routing_doubts_total{why="token_mismatch"}[15m]))
            / sum by (job, model) (rate(prefixgate_requests_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The gateway and the workers of {{ $labels.model }} count tokens differently.
          description: Their tokenizers or chat templates differ. The `tokenizer` setting names another.

      - alert: PrefixgateDependencyDown
        expr: min by (job, dependency) (prefixgate_dependency_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot use {{ $labels.dependency }}.
          description: Requests are still served. The gateway's log gives the cause.

      - alert: PrefixgateUsageDropped
        expr: sum by (job) (increase(prefixgate_usage_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Usage records were dropped, so statistics will be too low.
          description: The disk is full, or nothing reads the gateway's standard output.
