# Written by `make generate`. Do not edit.
apiVersion: v1
kind: Service
metadata:
  name: devledger-webhook
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
spec:
  selector:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: operator
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
# The operator fills in caBundle. It is left out here so that applying this again does not empty it.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: devledger-pins
  labels:
    app.kubernetes.io/name: devledger
webhooks:
  - name: pins.devledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pin is never silently ignored: while no operator answers, a pinned pod cannot be created.
    failurePolicy: Fail
    # A later webhook, such as HAMi's, may change the pod's scheduler or requests.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    clientConfig:
      service: {name: devledger-webhook, namespace: "devledger-system", path: /pin, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    matchConditions:
      - name: has-a-pin
        expression: |-
          object.metadata.?annotations.orValue({}).filter(k,
            k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$') ||
            k == 'hami.io/gpu-scheduler-policy' && object.metadata.annotations[k].lowerAscii().contains('mutex'))
          .exists(k, !object.metadata.annotations[k].matches(
            k in ['devledger.io/exclusive', 'nvidia.com/numa-bind'] ? r'(?i)^\s*(false)?\s*$' : r'^[\s,]*$'))
  # Volcano binds a pod with a copy of its annotations. This removes from the Binding the parts of a pin that the pod
  # already has, so that the policy devledger-pins-scheduling refuses only a change.
  - name: node-bindings.devledger.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service: {name: devledger-webhook, namespace: "devledger-system", path: /node-binding, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings], scope: Namespaced}
    matchConditions:
      - name: has-a-pin
        expression: |-
          object.metadata.?labels.orValue({}).exists(k,
            k == 'devledger.io/pinned' || k in ['apps.kubernetes.io/pod-index', 'batch.kubernetes.io/job-completion-index']) ||
          object.metadata.?annotations.orValue({}).exists(k,
            k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$') || k in ['hami.io/gpu-scheduler-policy', 'apps.kubernetes.io/pod-index'])
  # A pod can end within moments of its deletion. This gives the operator the time to keep its devices for its workload
  # first. It never refuses or changes anything, and a deletion goes ahead if no operator answers.
  - name: deletions.devledger.io
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: {name: devledger-webhook, namespace: "devledger-system", path: /deletion, port: 443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: Namespaced}
    objectSelector:
      matchLabels: {devledger.io/pinned: "true"}
    matchConditions:
      - name: runs-for-a-workload
        expression: |-
          has(oldObject.spec.nodeName) && !has(oldObject.metadata.deletionTimestamp) &&
          oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.kind in ['StatefulSet', 'ReplicaSet'])
