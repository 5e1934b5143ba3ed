# A plain Prometheus rule file. The chart wraps it in a PrometheusRule.
groups:
  - name: devledger-devices
    rules:
      - alert: DevledgerDeviceUnhealthy
        expr: max by (node, resource, device) (devledger_device_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.node }} is unhealthy"
          description: "`devledger who {{ $labels.node }}/{{ $labels.device }} --since 1d` names the pods that used it."
      - alert: DevledgerDevicesMissing
        expr: max(devledger_inventories{condition="AsExpected", status="False"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nodes with fewer healthy devices than expected: {{ $value }}"
          description: "`devledger doctor` names the nodes."
      - alert: DevledgerDeviceDoubleAllocated
        expr: max(devledger_bindings{phase="Degraded", reason="DoubleAllocated"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A kubelet has given one device to two pods
          description: "`kubectl get devicebindings -A -o wide` names them. Delete the later pod."
      - alert: DevledgerBindingsDegraded
        expr: max by (reason) (devledger_bindings{phase="Degraded", reason!="DoubleAllocated"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pods whose binding is Degraded, {{ $labels.reason }}: {{ $value }}"
          description: "`kubectl get devicebindings -A -o wide` names them."
      - alert: DevledgerPinCannotBeMet
        expr: max by (reason) (devledger_bindings{phase="Pending", reason=~"CardUuidMismatch|InvalidPin"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods that wait with {{ $labels.reason }}: {{ $value }}"
          description: No device that frees up will start them. `devledger explain POD` says why.
      - alert: DevledgerDisruptionBudgetSpent
        expr: max(devledger_inventories{reason="DisruptionBudgetExceeded"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: So many nodes have failed devices that taints and evictions have stopped
          description: Look for a common cause, such as a driver upgrade or a wrong `expect`.
  - name: devledger-components
    rules:
      - alert: DevledgerNoLeader
        expr: absent(devledger_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No devledger operator leads
          description: Bindings are not updated and pinned pods do not start. Read the operator's log.
      - alert: DevledgerInventoriesNotReady
        expr: max by (reason) (devledger_inventories{condition="Ready", status!="True", reason!="NodeNotFound"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Inventories that are not ready, {{ $labels.reason }}: {{ $value }}"
          description: "`devledger doctor` names the nodes and the remedy."
      - alert: DevledgerReconcileFailing
        expr: sum(rate(devledger_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The devledger operator keeps failing to write
          description: Its log names the object and the API server's answer.
      - alert: DevledgerQueueBehind
        expr: max(devledger_queue_depth) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The devledger operator is falling behind
          description: Check its CPU limit, and whether the API server answers 429.
      - alert: DevledgerWebhookCertificateExpiring
        expr: min(devledger_webhook_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The webhook's certificate has not been renewed
          description: Once it expires, no pinned pod can be created. Read the operator's log.
