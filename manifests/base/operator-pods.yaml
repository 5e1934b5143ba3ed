# Written by `make generate`. Do not edit.
# A blocker pod must be scheduled before any waiting pod, but must never preempt one.
# This class also owns the blockers and the DeviceTaintRules, so deleting it removes them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: devledger-blocker
  labels:
    app.kubernetes.io/name: devledger
value: 1000000000
preemptionPolicy: Never
description: For the pods by which devledger keeps a cordoned device from other pods.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: devledger-barrier
  labels:
    app.kubernetes.io/name: devledger
value: 999999999
preemptionPolicy: Never
description: For the pods by which devledger keeps a node's free devices for its blocker pods. They never run.
---
# Unchecked, the right to patch pods is the right to swap the image of any pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-pods
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: |-
        object.?metadata.?labels == oldObject.?metadata.?labels &&
        object.?metadata.?annotations == oldObject.?metadata.?annotations &&
        object.?metadata.?finalizers == oldObject.?metadata.?finalizers &&
        object.?metadata.?ownerReferences == oldObject.?metadata.?ownerReferences &&
        object.?spec.?containers == oldObject.?spec.?containers &&
        object.?spec.?initContainers == oldObject.?spec.?initContainers &&
        object.?spec.?tolerations == oldObject.?spec.?tolerations &&
        object.?spec.?nodeSelector == oldObject.?spec.?nodeSelector &&
        object.?spec.?terminationGracePeriodSeconds == oldObject.?spec.?terminationGracePeriodSeconds &&
        object.spec.?schedulingGates.orValue([]).filter(g, !(g.name in ['devledger.io/pin', 'devledger.io/hand-over'])) ==
        oldObject.spec.?schedulingGates.orValue([]).filter(g, !(g.name in ['devledger.io/pin', 'devledger.io/hand-over']))
      reason: Forbidden
      message: on a pod the operator may change only its own gates, the affinity and activeDeadlineSeconds
---
# Unchecked, the right to write a pod's status is the right to fail any pod, or to redirect the traffic of its Services.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-nominations
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
    - name: gated
      expression: "oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name in ['devledger.io/pin', 'devledger.io/stand-in'])"
  validations:
    - expression: |-
        object.?metadata.?labels == oldObject.?metadata.?labels &&
        object.?metadata.?annotations == oldObject.?metadata.?annotations &&
        object.?metadata.?finalizers == oldObject.?metadata.?finalizers &&
        [dyn(object).status, dyn(oldObject).status].all(status, status.all(field,
          field in ['nominatedNodeName', 'message'] || dyn(object).status[?field] == dyn(oldObject).status[?field]))
      reason: Forbidden
      message: in a pod's status the operator may change only nominatedNodeName and message
---
# The same right, on any other pod. The operator marks a pod before it preempts it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-victims
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
    - name: not-gated
      expression: "!oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name in ['devledger.io/pin', 'devledger.io/stand-in'])"
  validations:
    - expression: |-
        object.?metadata.?labels == oldObject.?metadata.?labels &&
        object.?metadata.?annotations == oldObject.?metadata.?annotations &&
        object.?metadata.?finalizers == oldObject.?metadata.?finalizers &&
        [dyn(object).status, dyn(oldObject).status].all(status, status.all(field,
          field == 'conditions' || dyn(object).status[?field] == dyn(oldObject).status[?field])) &&
        object.status.?conditions.orValue([]).filter(c, c.type != 'devledger.io/PreemptionTarget') ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != 'devledger.io/PreemptionTarget')
      reason: Forbidden
      message: in the status of a pod without its gates the operator may change only the condition devledger.io/PreemptionTarget
---
# Unchecked, the right to create pods in this namespace is the right to run anything as root on any node.
# The policy devledger-operator-pods keeps the operator from lifting a stand-in's gate.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-stand-ins
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, DELETE], resources: [pods]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  variables:
    - name: pod
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object)"
  validations:
    - expression: |-
        variables.pod.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/stand-in') ||
        variables.pod.metadata.?labels[?'devledger.io/blocker'].hasValue()
      reason: Forbidden
      message: the operator may create and delete only pods with the gate devledger.io/stand-in, which never run, and blocker pods
---
# The pods of the operator that do run can only sleep. Whatever this policy does not list is refused.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-blockers
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
    - name: runs
      expression: "!object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/stand-in')"
  variables:
    - name: pod
      expression: dyn(object).spec
    - name: container
      expression: variables.pod.containers[0]
  validations:
    - expression: |-
        variables.pod.all(k,
          k in ['containers', 'affinity', 'nodeSelector', 'tolerations', 'imagePullSecrets', 'securityContext', 'dnsPolicy',
                'restartPolicy', 'terminationGracePeriodSeconds', 'schedulerName', 'enableServiceLinks', 'priority',
                'priorityClassName', 'preemptionPolicy', 'serviceAccount', 'serviceAccountName', 'automountServiceAccountToken']) &&
        !variables.pod.?automountServiceAccountToken.orValue(true) &&
        variables.pod.?priorityClassName.orValue('') == 'devledger-blocker' &&
        !object.metadata.?labels[?'app.kubernetes.io/name'].hasValue()
      reason: Forbidden
      message: a blocker pod must have the class devledger-blocker, and no volume, token, host namespace, nodeName or label of a Service
    - expression: |-
        size(variables.pod.containers) == 1 && variables.container.?command.orValue([]) == ['sleep', '2147483647'] &&
        variables.container.all(k,
          k in ['name', 'image', 'imagePullPolicy', 'command', 'env', 'resources', 'securityContext',
                'terminationMessagePath', 'terminationMessagePolicy']) &&
        variables.container.?env.orValue([]).all(e, !has(e.valueFrom))
      reason: Forbidden
      message: a blocker pod must have one container, which only sleeps
    # OpenShift adds fsGroup and an SELinux level.
    - expression: |-
        variables.container.?securityContext.?runAsNonRoot.orValue(false) &&
        !variables.container.securityContext.?allowPrivilegeEscalation.orValue(true) &&
        [variables.pod, variables.container].map(c, c.?securityContext.orValue({})).all(c, c.all(k,
          k in ['runAsUser', 'runAsNonRoot', 'fsGroup', 'readOnlyRootFilesystem', 'allowPrivilegeEscalation'] ||
          k == 'capabilities' && !has(c[k].add) || k == 'seccompProfile' && c[k].type == 'RuntimeDefault' ||
          k == 'seLinuxOptions' && c[k].all(option, option == 'level'))) &&
        object.metadata.?annotations.orValue({}).all(k, !k.contains('apparmor.security.'))
      reason: Forbidden
      message: a blocker pod may have no privileges
---
# Unchecked, the right to make DeviceTaintRules is the right to delete every pod that has a claim.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-taint-rules
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
  matchConditions:
    - name: operator
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-operator'"
  validations:
    - expression: "[dyn(object), dyn(oldObject)].all(o, o == null || o.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'devledger-operator')"
      reason: Forbidden
      message: the operator may touch only DeviceTaintRules that have its label
    - expression: |-
        request.operation == 'DELETE' ||
        dyn(object).spec.taint.key == 'devledger.io/cordoned' && dyn(object).spec.taint.effect == 'NoSchedule' &&
        ['driver', 'pool', 'device'].all(k, dyn(object).spec.?deviceSelector[?k].orValue('') != '')
      reason: Forbidden
      message: a rule of the operator may only put the taint devledger.io/cordoned:NoSchedule on one device
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-pods
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-nominations
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-nominations
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-victims
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-victims
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-stand-ins
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-stand-ins
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-blockers
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-blockers
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-operator-taint-rules
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-operator-taint-rules
  validationActions: [Deny]
