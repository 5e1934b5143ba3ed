# For `promtool test rules`. Each case names every alert that fires, so one that fires needlessly fails too.
rule_files:
  - ../../manifests/chart/monitoring/alerts.yaml
tests:
  - name: a healthy installation raises nothing
    input_series:
      - {series: 'devledger_leader{pod="a"}', values: 1+0x120}
      - {series: 'devledger_leader{pod="b"}', values: 0+0x120}
      - {series: 'devledger_device_healthy{node="n", device="SIM-0"}', values: 1+0x60 0 0 1+0x58}
      - {series: 'devledger_bindings{phase="Bound"}', values: 9+0x120}
      - {series: 'devledger_bindings{phase="Pending", reason="DeviceBusy"}', values: 2+0x120}
      - {series: 'devledger_inventories{condition="Ready", status="True", reason="Ready"}', values: 2+0x120}
      - {series: 'devledger_inventories{condition="Ready", status="False", reason="NodeNotFound"}', values: 1+0x120}
      - {series: devledger_reconcile_errors_total, values: 0+0x50 3+0x70}
      - {series: devledger_queue_depth, values: 0+0x50 5000 5000 0+0x68}
      - {series: devledger_webhook_certificate_expiry_timestamp_seconds, values: 31536000+0x120}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}

  - name: failed hardware is reported by device and reason
    input_series:
      - {series: devledger_leader, values: 1+0x40}
      - {series: 'devledger_device_healthy{node="n", resource="r", device="SIM-3"}', values: 0+0x40}
      - {series: 'devledger_bindings{phase="Degraded", reason="DeviceRemoved"}', values: 1+0x40}
      - {series: 'devledger_bindings{phase="Degraded", reason="DoubleAllocated"}', values: 2+0x40}
      - {series: 'devledger_bindings{phase="Pending", reason="CardUuidMismatch"}', values: 1+0x40}
      - series: 'devledger_inventories{condition="AsExpected", status="False", reason="DisruptionBudgetExceeded"}'
        values: 3+0x40
    promql_expr_test:
      - expr: count by (alertname, device, reason) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="DevledgerDeviceUnhealthy", device="SIM-3"}', value: 1}
          - {labels: '{alertname="DevledgerBindingsDegraded", reason="DeviceRemoved"}', value: 1}
          - {labels: '{alertname="DevledgerDeviceDoubleAllocated"}', value: 1}
          - {labels: '{alertname="DevledgerPinCannotBeMet", reason="CardUuidMismatch"}', value: 1}
          - {labels: '{alertname="DevledgerDevicesMissing"}', value: 1}
          - {labels: '{alertname="DevledgerDisruptionBudgetSpent"}', value: 1}

  - name: an operator in trouble is reported
    input_series:
      - {series: devledger_leader, values: 0+0x70}
      - {series: 'devledger_inventories{condition="Ready", status="False", reason="AgentSilent"}', values: 1+0x70}
      - {series: devledger_reconcile_errors_total, values: 0+1x70}
      - {series: devledger_queue_depth, values: 900+0x70}
      - {series: devledger_webhook_certificate_expiry_timestamp_seconds, values: 86400+0x70}
    promql_expr_test:
      - expr: count by (alertname, reason) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="DevledgerNoLeader"}', value: 1}
          - {labels: '{alertname="DevledgerInventoriesNotReady", reason="AgentSilent"}', value: 1}
          - {labels: '{alertname="DevledgerReconcileFailing"}', value: 1}
          - {labels: '{alertname="DevledgerQueueBehind"}', value: 1}
          - {labels: '{alertname="DevledgerWebhookCertificateExpiring"}', value: 1}

  - name: an operator that is gone is reported
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="DevledgerNoLeader"}', value: 1}
