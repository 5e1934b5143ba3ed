apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-agent
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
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
      expression: {{ include "devledger.callerIs" (list . "agent") | quote }}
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
        {{- include "devledger.unchanged" (list "status.conditions" "status.handledSequence" "status.reservations" "status.kept" "status.lastEvictionTime" "status.expected" "status.cursors" "status.evictedFor" "status.heldBack" "status.suspects") | nindent 8 }}
      reason: Forbidden
      message: only the operator writes conditions, handledSequence, cursors, reservations, kept, lastEvictionTime, evictedFor, heldBack, suspects and expected
---
{{ include "devledger.enforce" "devledger-agent" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-agent-slices
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: agent
      expression: {{ include "devledger.callerIs" (list . "agent") | quote }}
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
{{ include "devledger.enforce" "devledger-agent-slices" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-inventories
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [deviceinventories]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  variables:
    - name: spec
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object).?spec.orValue(null)"
  validations:
    # Server-side apply leaves null where it has emptied a spec.
    - expression: variables.spec == null || size(variables.spec) == 0
      reason: Forbidden
      message: the operator may create and delete only inventories that have no spec
---
{{ include "devledger.enforce" "devledger-operator-inventories" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-nodes
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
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
        {{- include "devledger.unchanged" (list "metadata.annotations" "metadata.finalizers" "metadata.ownerReferences" "spec.unschedulable" "spec.podCIDR" "spec.podCIDRs" "spec.providerID" "spec.externalID" "spec.configSource") | nindent 8 }} &&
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
        {{- include "devledger.unchanged" (list "status.conditions" "status.addresses" "status.daemonEndpoints" "status.nodeInfo" "status.images" "status.volumesInUse" "status.volumesAttached" "status.config" "status.runtimeHandlers" "status.features" "status.phase") | nindent 8 }} &&
        variables.amounts.all(a,
          a.now.all(k, k in a.before && a.before[k] == a.now[k]) &&
          a.before.all(k, k in a.now || k.contains('/') && a.before[k] == '0'))
      reason: Forbidden
      message: from a Node's status the operator may only remove an extended resource of which it has none
---
{{ include "devledger.enforce" "devledger-operator-nodes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-classes
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE, DELETE], resources: [deviceclasses]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: {{ include "devledger.isManaged" . | quote }}
      reason: Forbidden
      message: the operator may touch only DeviceClasses that have its label
    - expression: |-
        request.operation == 'DELETE' ||
        !has(dyn(object).spec.config) && {{ include "devledger.selectsOurs" "dyn(object).spec" }}
      reason: Forbidden
      message: the operator's DeviceClasses may select only devices of devledger.io
---
{{ include "devledger.enforce" "devledger-operator-classes" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-cordons
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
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
        variables.by.startsWith('handler/') && {{ include "devledger.callerIs" (list . "operator") }} ||
        authorizer.group('').resource('users').name(variables.by).check('impersonate').allowed()
      reason: Forbidden
      messageExpression: "'spec.by must be empty or your own name, ' + request.userInfo.username"
    - expression: |-
        request.operation == 'CREATE' ||
        dyn(object).spec.node == dyn(oldObject).spec.node && dyn(object).spec.device == dyn(oldObject).spec.device
      message: a cordon cannot move to another device; make a new one
---
{{ include "devledger.enforce" "devledger-cordons" }}
---
# The namespace admits privileged pods for the agent's sake, so the right to make Jobs there would be root on every node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-jobs
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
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
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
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
{{ include "devledger.enforce" "devledger-operator-jobs" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-cordons
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [CREATE], resources: [devicecordons]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: >-
        dyn(object).spec.?by.orValue('') == 'handler/' + object.metadata.?labels[?'devledger.io/handler'].orValue('?') &&
        !dyn(object).spec.?drain.orValue(false)
      reason: Forbidden
      message: the operator may cordon only in the name of a handler, and may not drain
---
{{ include "devledger.enforce" "devledger-operator-cordons" }}
