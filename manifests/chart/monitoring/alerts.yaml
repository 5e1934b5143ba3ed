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
        expr: max by (node) (devledger_inventory_condition{condition="AsExpected", status="False"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has fewer healthy devices than expected"
          description: "`kubectl describe deviceinventory {{ $labels.node }}` says which are missing."
      - alert: DevledgerDeviceDoubleAllocated
        # A degraded pod's other devices have one holder, and are not named.
        expr: |-
          max by (node, device) (devledger_binding_degraded{reason="DoubleAllocated"})
            and count by (node, device) (group by (node, device, namespace, pod) (devledger_binding_info)) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet of {{ $labels.node }} has given {{ $labels.device }} to two pods"
          description: "`kubectl get devicebindings -A -o wide` names the pods. Delete the later pod."
      - alert: DevledgerBindingsDegraded
        expr: max by (node, device, namespace, pod, reason) (devledger_binding_degraded{reason!="DoubleAllocated"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} holds {{ $labels.device }} on {{ $labels.node }}: {{ $labels.reason }}"
          description: "`kubectl describe devicebinding -n {{ $labels.namespace }} {{ $labels.pod }}` says more."
      - alert: DevledgerDeviceUsedWithoutHold
        expr: max by (node, device) (devledger_device_unheld_uses) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A process uses {{ $labels.device }} on {{ $labels.node }} without holding it"
          description: "`devledger who {{ $labels.node }}/{{ $labels.device }}` names the process and its pod."
      - alert: DevledgerPinCannotBeMet
        expr: max by (reason) (devledger_bindings{phase="Pending", reason=~"CardUuidMismatch|InvalidPin"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods that wait with {{ $labels.reason }}: {{ $value }}"
          description: No device that frees up will start them. `devledger explain POD` says why.
      - alert: DevledgerDisruptionBudgetSpent
        expr: max by (node, device, reaction) (devledger_disruption_blocked)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The disruption budget holds back `{{ $labels.reaction }}` on {{ $labels.node }}
            for {{ or $labels.device "a missing device" }}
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
        expr: max by (node, reason) (devledger_inventory_condition{condition="Ready", reason!="NodeNotFound"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The inventory of {{ $labels.node }} is not ready: {{ $labels.reason }}"
          description: "`devledger doctor` names the cause and the remedy."
      - alert: DevledgerHandlerFailing
        expr: max by (handler, reason) (devledger_handler_failing)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The handler {{ $labels.handler }} is not ready: {{ $labels.reason }}"
          description: "`kubectl get devicehandlers -A` gives the cause."
      - alert: DevledgerArchiveStalled
        expr: max(devledger_archive_stalled) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The devledger archive cannot write to its database
          description: Holds are lost once they leave their node's history. `devledger doctor` gives the cause.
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
