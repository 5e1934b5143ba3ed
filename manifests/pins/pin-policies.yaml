# Written by `make generate`. Do not edit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-pins
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its labels and annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  variables:
    - name: keys
      expression: |-
        object.metadata.?annotations.orValue({}).filter(k,
          k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$') ||
          k == 'hami.io/gpu-scheduler-policy' && object.metadata.annotations[k].lowerAscii().contains('mutex')) +
        oldObject.metadata.?annotations.orValue({}).filter(k,
          k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$') ||
          k == 'hami.io/gpu-scheduler-policy' && oldObject.metadata.annotations[k].lowerAscii().contains('mutex'))
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: variables.keys.all(k, object.metadata.?annotations[?k] == oldObject.metadata.?annotations[?k])
      reason: Forbidden
      message: a pin cannot be added, changed or removed once the pod exists; create a new pod
    - expression: |-
        !('devledger.io/use-by-ordinal' in variables.keys) ||
        ['apps.kubernetes.io/pod-index', 'batch.kubernetes.io/job-completion-index'].all(k,
          object.metadata.?labels[?k] == oldObject.metadata.?labels[?k] &&
          object.metadata.?annotations[?k] == oldObject.metadata.?annotations[?k])
      reason: Forbidden
      message: the ordinal of a pod with devledger.io/use-by-ordinal cannot be changed
    - expression: |-
        variables.operator ||
        object.metadata.?labels[?'devledger.io/pinned'] == oldObject.metadata.?labels[?'devledger.io/pinned']
      reason: Forbidden
      message: only devledger sets the label devledger.io/pinned
    - expression: |-
        variables.operator ||
        object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/pin') ==
        oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/pin')
      reason: Forbidden
      message: only devledger lifts the gate devledger.io/pin; the pod's DeviceBinding says why it waits
---
# When a scheduler binds a pod to a node, the API server copies the Binding's annotations and labels to the pod.
# The webhook node-bindings.devledger.io has already removed those that would change nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-pins-scheduling
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
  validations:
    - expression: |-
        !(
          object.metadata.?labels.orValue({}).exists(k,
            k == 'devledger.io/pinned' || k in ['apps.kubernetes.io/pod-index', 'batch.kubernetes.io/job-completion-index']) ||
          object.metadata.?annotations.orValue({}).exists(k,
            k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$') || k in ['hami.io/gpu-scheduler-policy', 'apps.kubernetes.io/pod-index'])
        )
      reason: Forbidden
      message: a pin cannot be added, changed or removed by binding the pod to a node
---
# Unchecked, the right to make claims reaches any driver's devices, and that to delete them any workload's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-claims
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, DELETE], resources: [resourceclaims]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: "[dyn(object), dyn(oldObject)].all(o, o == null || o.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'devledger-operator')"
      reason: Forbidden
      message: the operator may touch only claims that have its label
    - expression: request.operation == 'CREATE' || !dyn(oldObject).?status.?allocation.hasValue()
      reason: Forbidden
      message: the operator may delete no claim that has its devices
    - expression: |-
        request.operation == 'DELETE' ||
        object.metadata.?ownerReferences.orValue([]).map(o, o.kind) == ['Pod'] &&
        !has(dyn(object).spec.devices.config) &&
        dyn(object).spec.devices.requests.all(r,
          has(r.exactly) && !has(r.exactly.adminAccess) && r.exactly.?selectors[?0].?cel.?expression.orValue('').matches(r'^device\.driver == "devledger\.io" && device\.attributes\["devledger\.io"\]\.resource == "[-\w./]+"$'))
      reason: Forbidden
      message: the operator may claim only devices of devledger.io, for one pod and without admin access
---
# Unchecked, these rights would let the operator rewrite any request, or mint a token for the agent.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-webhook
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [mutatingwebhookconfigurations]
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: |-
        request.resource.resource != 'secrets' ||
        object.metadata.name == 'devledger-webhook-tls' && dyn(object).type in ['kubernetes.io/tls', 'Opaque']
      reason: Forbidden
      message: the operator may create only the Secret that holds its certificate
    - expression: |-
        request.resource.resource == 'secrets' ||
        dyn(object).webhooks.map(w, w.?name) == dyn(oldObject).webhooks.map(w, w.?name) &&
        dyn(object).webhooks.map(w, w.?clientConfig.?service) == dyn(oldObject).webhooks.map(w, w.?clientConfig.?service) &&
        dyn(object).webhooks.map(w, w.?clientConfig.?url) == dyn(oldObject).webhooks.map(w, w.?clientConfig.?url) &&
        dyn(object).webhooks.map(w, w.?rules) == dyn(oldObject).webhooks.map(w, w.?rules) &&
        dyn(object).webhooks.map(w, w.?matchConditions) == dyn(oldObject).webhooks.map(w, w.?matchConditions) &&
        dyn(object).webhooks.map(w, w.?matchPolicy) == dyn(oldObject).webhooks.map(w, w.?matchPolicy) &&
        dyn(object).webhooks.map(w, w.?namespaceSelector) == dyn(oldObject).webhooks.map(w, w.?namespaceSelector) &&
        dyn(object).webhooks.map(w, w.?objectSelector) == dyn(oldObject).webhooks.map(w, w.?objectSelector) &&
        dyn(object).webhooks.map(w, w.?failurePolicy) == dyn(oldObject).webhooks.map(w, w.?failurePolicy) &&
        dyn(object).webhooks.map(w, w.?reinvocationPolicy) == dyn(oldObject).webhooks.map(w, w.?reinvocationPolicy)
      reason: Forbidden
      message: in its webhook's configuration the operator may change only caBundle
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-pins
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-pins
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-pins-scheduling
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-pins-scheduling
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-claims
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-claims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-webhook
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-webhook
  validationActions: [Deny]
