# Written by `make generate`. Do not edit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-agent
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [devledger.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [deviceinventories/status, devicehistories]
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: agent
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-agent'"
  variables:
    # The API server takes this from the token, so the caller cannot choose it.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: own
      expression: "(request.resource.resource == 'leases' ? 'agent-' : '') + variables.node"
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token names no node; use a pod's token, or one that is bound to a Node
    - expression: object.metadata.name == variables.own
      reason: Forbidden
      messageExpression: "'the agent of ' + variables.node + ' may write only ' + variables.own"
    - expression: |-
        request.resource.resource != 'deviceinventories' ||
        object.?status.?conditions == oldObject.?status.?conditions &&
        object.?status.?handledSequence == oldObject.?status.?handledSequence &&
        object.?status.?reservations == oldObject.?status.?reservations &&
        object.?status.?kept == oldObject.?status.?kept &&
        object.?status.?lastEvictionTime == oldObject.?status.?lastEvictionTime &&
        object.?status.?expected == oldObject.?status.?expected &&
        object.?status.?cursors == oldObject.?status.?cursors &&
        object.?status.?evictedFor == oldObject.?status.?evictedFor &&
        object.?status.?heldBack == oldObject.?status.?heldBack &&
        object.?status.?suspects == oldObject.?status.?suspects
      reason: Forbidden
      message: only the operator writes conditions, handledSequence, cursors, reservations, kept, lastEvictionTime, evictedFor, heldBack, suspects and expected
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-agent-slices
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: agent
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-agent'"
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # An update can change neither driver, node nor pool.
    - name: spec
      expression: "dyn(request.operation == 'CREATE' ? object : oldObject).spec"
  validations:
    - expression: >-
        variables.node != '' && variables.spec.driver == 'devledger.io' &&
        variables.spec.?nodeName.orValue('') == variables.node && variables.spec.pool.name == variables.node
      reason: Forbidden
      messageExpression: "'the agent of ' + variables.node + ' may write only the slices of devledger.io for that node'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-inventories
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [deviceinventories]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  variables:
    - name: spec
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object).?spec.orValue(null)"
  validations:
    # Server-side apply leaves null where it has emptied a spec.
    - expression: variables.spec == null || size(variables.spec) == 0
      reason: Forbidden
      message: the operator may create and delete only inventories that have no spec
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-nodes
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  variables:
    - name: key
      expression: "'status-taint.cluster-autoscaler.kubernetes.io/devledger'"
    - name: labels
      expression: "[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})]"
    - name: amounts
      expression: |-
        [{'now': dyn(object).status.?capacity.orValue({}), 'before': dyn(oldObject).status.?capacity.orValue({})},
         {'now': dyn(object).status.?allocatable.orValue({}), 'before': dyn(oldObject).status.?allocatable.orValue({})}]
  validations:
    - expression: |-
        object.?metadata.?annotations == oldObject.?metadata.?annotations &&
        object.?metadata.?finalizers == oldObject.?metadata.?finalizers &&
        object.?metadata.?ownerReferences == oldObject.?metadata.?ownerReferences &&
        object.?spec.?unschedulable == oldObject.?spec.?unschedulable &&
        object.?spec.?podCIDR == oldObject.?spec.?podCIDR &&
        object.?spec.?podCIDRs == oldObject.?spec.?podCIDRs &&
        object.?spec.?providerID == oldObject.?spec.?providerID &&
        object.?spec.?externalID == oldObject.?spec.?externalID &&
        object.?spec.?configSource == oldObject.?spec.?configSource &&
        variables.labels.all(one, variables.labels.all(other,
          one.all(k, k.matches('^(model|excluded|invited)[.]devledger[.]io/') || k in other && other[k] == one[k]))) &&
        object.spec.?taints.orValue([]).filter(t, t.key != variables.key) ==
        oldObject.spec.?taints.orValue([]).filter(t, t.key != variables.key)
      reason: Forbidden
      message: on a Node the operator may change only its own taint and labels
    - expression: object.spec.?taints.orValue([]).all(t, t.key != variables.key || t.effect == 'NoSchedule')
      reason: Forbidden
      message: the operator's taint must be NoSchedule
    - expression: |-
        object.?status.?conditions == oldObject.?status.?conditions &&
        object.?status.?addresses == oldObject.?status.?addresses &&
        object.?status.?daemonEndpoints == oldObject.?status.?daemonEndpoints &&
        object.?status.?nodeInfo == oldObject.?status.?nodeInfo &&
        object.?status.?images == oldObject.?status.?images &&
        object.?status.?volumesInUse == oldObject.?status.?volumesInUse &&
        object.?status.?volumesAttached == oldObject.?status.?volumesAttached &&
        object.?status.?config == oldObject.?status.?config &&
        object.?status.?runtimeHandlers == oldObject.?status.?runtimeHandlers &&
        object.?status.?features == oldObject.?status.?features &&
        object.?status.?phase == oldObject.?status.?phase &&
        variables.amounts.all(a,
          a.now.all(k, k in a.before && a.before[k] == a.now[k]) &&
          a.before.all(k, k in a.now || k.contains('/') && a.before[k] == '0'))
      reason: Forbidden
      message: from a Node's status the operator may only remove an extended resource of which it has none
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-classes
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [deviceclasses]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: "[dyn(object), dyn(oldObject)].all(o, o == null || o.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'devledger-operator')"
      reason: Forbidden
      message: the operator may touch only DeviceClasses that have its label
    - expression: |-
        request.operation == 'DELETE' ||
        !has(dyn(object).spec.config) && dyn(object).spec.?selectors[?0].?cel.?expression.orValue('').matches(r'^device\.driver == "devledger\.io" && device\.attributes\["devledger\.io"\]\.resource == "[-\w./]+"$')
      reason: Forbidden
      message: the operator's DeviceClasses may select only devices of devledger.io
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-cordons
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [devicecordons]}
  matchConditions:
    # Whoever may edit cordons could delete this one, so they may also ask for its test.
    - name: spec-is-written
      expression: |-
        request.operation == 'CREATE' ||
        [dyn(object).spec, dyn(oldObject).spec].exists(spec, spec.exists(field,
          field != 'test' && dyn(object).spec[?field] != dyn(oldObject).spec[?field]))
  variables:
    - name: by
      expression: dyn(object).spec.?by.orValue('')
  validations:
    # Whoever may impersonate a user could write in that user's name anyway.
    - expression: |-
        variables.by in ['', request.userInfo.username] ||
        variables.by.startsWith('handler/') && request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator' ||
        authorizer.group('').resource('users').name(variables.by).check('impersonate').allowed()
      reason: Forbidden
      messageExpression: "'spec.by must be empty or your own name, ' + request.userInfo.username"
    - expression: |-
        request.operation == 'CREATE' ||
        dyn(object).spec.node == dyn(oldObject).spec.node && dyn(object).spec.device == dyn(oldObject).spec.device
      message: a cordon cannot move to another device; make a new one
---
# The namespace admits privileged pods for the agent's sake, so the right to make Jobs there would be root on every node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-jobs
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: devledger.io/privileged-jobs, operator: NotIn, values: ["true"]}
    resourceRules:
      - {apiGroups: [batch], apiVersions: ["*"], operations: [CREATE], resources: [jobs]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  variables:
    - name: template
      expression: dyn(object).spec.template
    - name: pod
      expression: variables.template.spec
    - name: contexts
      expression: ([variables.pod] + variables.pod.containers + variables.pod.?initContainers.orValue([])).map(c, c.?securityContext.orValue({}))
    - name: remedy
      expression: "', unless its namespace has the label devledger.io/privileged-jobs=true'"
  validations:
    - expression: |-
        !variables.pod.?hostPID.orValue(false) && !variables.pod.?hostIPC.orValue(false) &&
        variables.contexts.all(c, c.all(k,
          k in ['runAsUser', 'runAsGroup', 'runAsNonRoot', 'fsGroup', 'fsGroupChangePolicy', 'supplementalGroups',
                'supplementalGroupsPolicy', 'readOnlyRootFilesystem', 'allowPrivilegeEscalation'] ||
          k == 'privileged' && !c[k] || k == 'capabilities' && !has(c[k].add) ||
          k in ['seccompProfile', 'appArmorProfile'] && c[k].type != 'Unconfined')) &&
        variables.template.?metadata.?annotations.orValue({}).all(k, !k.contains('.security.'))
      reason: Forbidden
      messageExpression: "'the Job of a handler may have no privileges' + variables.remedy"
    - expression: |-
        variables.pod.?volumes.orValue([]).all(v, v.all(k,
          k in ['name', 'emptyDir', 'configMap', 'secret', 'downwardAPI', 'projected', 'image']))
      reason: Forbidden
      messageExpression: "'the Job of a handler may mount nothing of the host and no persistent volume' + variables.remedy"
    - expression: |-
        variables.pod.?serviceAccountName.orValue('default') == 'default' &&
        variables.template.?metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'devledger'
      reason: Forbidden
      messageExpression: "'the Job of a handler must have the default ServiceAccount, and not the labels of devledger' + variables.remedy"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-cordons
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [CREATE], resources: [devicecordons]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: >-
        dyn(object).spec.?by.orValue('') == 'handler/' + object.metadata.?labels[?'devledger.io/handler'].orValue('?') &&
        !dyn(object).spec.?drain.orValue(false)
      reason: Forbidden
      message: the operator may cordon only in the name of a handler, and may not drain
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-agent
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-agent
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-agent-slices
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-agent-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-inventories
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-inventories
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-nodes
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-nodes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-classes
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-classes
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-cordons
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-cordons
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-jobs
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-jobs
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-cordons
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-cordons
  validationActions: [Deny]
