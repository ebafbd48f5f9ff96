# docs/runbook.md says what to do for each. They use no scrape labels, so they work in any Prometheus that
# monitors one installation.
groups:
  - name: reach
    rules:
      - alert: ReachProcessDown
        expr: |
          label_replace(absent(reach_ready{process="hub"} == 1), "process", "hub", "", "")
          or label_replace(absent(reach_ready{process="router"} == 1), "process", "router", "", "")
          or label_replace(absent(reach_ready{process="coordinator"} == 1), "process", "coordinator", "", "")
          or label_replace(absent(reach_ready{process="recorder"} == 1), "process", "recorder", "", "")
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No {{ $labels.process }} is at work."}

      - alert: ReachStoreDown
        expr: max by (store) (reach_store_up) == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No coordinator can use {{ $labels.store }}."}

      - alert: ReachFallingBehind
        expr: sum by (group) (reach_consumer_lag) > 10000
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.group }} is {{ $value }} records behind."}

      - alert: ReachConnectorDown
        expr: max by (release) (reach_connector_replicas) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.release }} receives calls, but has no worker."}

      - alert: ReachConnectorDegraded
        expr: max by (release) (reach_connector_degraded) == 1
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Every worker of {{ $labels.release }} fails a probe."}

      - alert: ReachToolFailing
        expr: |
          sum by (tool) (increase(reach_calls_total{status=~"failed|timeout|unavailable|unknown"}[10m])) > 5
          and sum by (tool) (rate(reach_calls_total{status=~"failed|timeout|unavailable|unknown"}[10m]))
            > 0.2 * sum by (tool) (rate(reach_calls_total[10m]))
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Over a fifth of the calls to {{ $labels.tool }} fail."}

      - alert: ReachUnknownWrites
        expr: max(reach_ledger_open{status="unknown"}) > 0
        for: 10m  # Time for a late outcome or a reconcile hook to settle it.
        labels: {severity: ticket}
        annotations: {summary: "{{ $value }} writes may or may not have happened."}

      - alert: ReachPlansNeedAttention
        expr: max(reach_ledger_open{status="needs_attention"}) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $value }} plans are neither done nor undone."}

      - alert: ReachApprovalsWaiting
        expr: max(reach_ledger_oldest_seconds{status="awaiting_approval"}) > 86400
        labels: {severity: ticket}
        annotations: {summary: "A call has awaited approval for over a day."}

      - alert: ReachOutboxStuck
        expr: max(reach_unsent{queue="outbox"}) > 1000
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $value }} batches of outcomes have not reached Kafka."}

      - alert: ReachWebhookFailing
        expr: max(reach_unsent{queue="webhooks"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $value }} webhooks have not been taken."}

      - alert: ReachEventsHeld
        expr: max by (trigger) (reach_held_events) > 0
        labels: {severity: page}
        annotations: {summary: "{{ $value }} events of {{ $labels.trigger }} are held as a possible loop."}

      # A reason's series begins with its first dead letter, which increase() alone would miss.
      - alert: ReachDeadLetters
        expr: |
          sum by (reason) (
            increase(reach_dead_letters_total[15m]) > 0
            or (reach_dead_letters_total unless reach_dead_letters_total offset 15m)
          )
        labels: {severity: ticket}
        annotations: {summary: "Records were given up on as {{ $labels.reason }}."}
