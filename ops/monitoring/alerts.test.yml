# promtool test rules ops/monitoring/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a busy installation in good health is silent
    interval: 1m
    input_series:
      - {series: 'reach_ready{process="hub"}', values: 1x60}
      - {series: 'reach_ready{process="router",instance="a"}', values: 1x60}
      - {series: 'reach_ready{process="router",instance="b"}', values: 0+0x60}
      - {series: 'reach_ready{process="coordinator"}', values: 1x60}
      - {series: 'reach_ready{process="recorder"}', values: 1x60}
      - {series: 'reach_store_up{store="postgres"}', values: 1x60}
      - {series: 'reach_consumer_lag{group="reach.router"}', values: 1000x60}
      - {series: 'reach_connector_replicas{release="shop@1.0.0"}', values: 2x60}
      - {series: 'reach_connector_degraded{release="shop@1.0.0"}', values: 0+0x60}
      - {series: 'reach_calls_total{tool="a",status="ok"}', values: 0+100x60}
      - {series: 'reach_calls_total{tool="a",status="failed"}', values: 0+5x60}
      - {series: 'reach_ledger_open{status="unknown"}', values: 0+0x55 1x4}
      - {series: 'reach_ledger_open{status="needs_attention"}', values: 0+0x60}
      - {series: 'reach_ledger_oldest_seconds{status="awaiting_approval"}', values: 0+60x60}
      - {series: 'reach_unsent{queue="outbox"}', values: 200x60}
      - {series: 'reach_unsent{queue="webhooks"}', values: 0+0x60}
      - {series: 'reach_dead_letters_total{reason="unsigned"}', values: 3x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 60m, exp_samples: []}

  - name: each fault fires its alert once
    interval: 1m
    input_series:
      - {series: 'reach_ready{process="hub"}', values: 1x60}
      - {series: 'reach_ready{process="router"}', values: 1x30 0+0x30}
      - {series: 'reach_ready{process="coordinator"}', values: 1x60}
      - {series: 'reach_ready{process="recorder"}', values: 1x30 stale}
      - {series: 'reach_store_up{store="redis"}', values: 0+0x60}
      - {series: 'reach_consumer_lag{group="reach.router",instance="a"}', values: 6000x60}
      - {series: 'reach_consumer_lag{group="reach.router",instance="b"}', values: 6000x60}
      - {series: 'reach_connector_replicas{release="shop@1.0.0"}', values: 0+0x60}
      - {series: 'reach_connector_degraded{release="crm@2.0.0"}', values: 1x60}
      - {series: 'reach_calls_total{tool="a",status="ok"}', values: 0+10x60}
      - {series: 'reach_calls_total{tool="a",status="timeout"}', values: 0+5x60}
      - {series: 'reach_ledger_open{status="unknown",instance="a"}', values: 1x60}
      - {series: 'reach_ledger_open{status="unknown",instance="b"}', values: 1x60}
      - {series: 'reach_ledger_open{status="needs_attention"}', values: 1x60}
      - {series: 'reach_ledger_oldest_seconds{status="awaiting_approval"}', values: 86000+60x60}
      - {series: 'reach_unsent{queue="outbox"}', values: 0+100x60}
      - {series: 'reach_unsent{queue="webhooks"}', values: 2x60}
      - {series: 'reach_held_events{trigger="order_paid"}', values: 1x60}
      - {series: 'reach_dead_letters_total{reason="unsigned"}', values: _x55 1x5}
    promql_expr_test:
      - expr: count without (alertstate, severity, status) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ReachProcessDown",process="router"}', value: 1}
          - {labels: '{alertname="ReachProcessDown",process="recorder"}', value: 1}
          - {labels: '{alertname="ReachStoreDown",store="redis"}', value: 1}
          - {labels: '{alertname="ReachFallingBehind",group="reach.router"}', value: 1}
          - {labels: '{alertname="ReachConnectorDown",release="shop@1.0.0"}', value: 1}
          - {labels: '{alertname="ReachConnectorDegraded",release="crm@2.0.0"}', value: 1}
          - {labels: '{alertname="ReachToolFailing",tool="a"}', value: 1}
          - {labels: '{alertname="ReachUnknownWrites"}', value: 1}
          - {labels: '{alertname="ReachPlansNeedAttention"}', value: 1}
          - {labels: '{alertname="ReachApprovalsWaiting"}', value: 1}
          - {labels: '{alertname="ReachOutboxStuck"}', value: 1}
          - {labels: '{alertname="ReachWebhookFailing"}', value: 1}
          - {labels: '{alertname="ReachEventsHeld",trigger="order_paid"}', value: 1}
          - {labels: '{alertname="ReachDeadLetters",reason="unsigned"}', value: 1}
