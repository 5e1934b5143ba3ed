# Written by `make generate`. Do not edit.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
---
# The policy devledger-archive narrows its rights to write. This role owns the APIService, which is deleted with it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-archive
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [devledger.io], resources: [devicehistories, deviceinventories], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # Not through a RoleBinding in kube-system, where a GitOps project may have no right to write.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [list, watch]}
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.history.devledger.io]
    verbs: [get, patch, delete]
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [devledger-archive], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [patch]}
---
# The operator asks the archive for the suspects while a handler asks for DeviceSuspect.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-operator-suspects
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [history.devledger.io], resources: [devicesuspects, archivegaps], verbs: [list]}
---
# Part of the stock roles view, edit and admin. Bound in one namespace, it shows nothing of another's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-hold-reader
  labels:
    app.kubernetes.io/name: devledger
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [history.devledger.io]
    resources: [deviceholds, deviceusages, devicesuspects, archivegaps, freedevices, devicecapacities]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devledger-archive
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: devledger-archive}
subjects:
  - {kind: ServiceAccount, name: devledger-archive, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devledger-operator-suspects
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: devledger-operator-suspects}
subjects:
  - {kind: ServiceAccount, name: devledger-operator, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [devledger-archive-tls], verbs: [get, update]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], resourceNames: ["devledger-archive"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: devledger-archive}
subjects:
  - {kind: ServiceAccount, name: devledger-archive, namespace: "devledger-system"}
---
# Unchecked, these rights would let the archive send the API server's calls elsewhere, mint a token for the agent, or
# take another claim's volume.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-archive
  labels:
    app.kubernetes.io/name: devledger
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}
      - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [apiservices]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [persistentvolumes]}
  matchConditions:
    - name: archive
      expression: "request.userInfo.username == 'system:serviceaccount:devledger-system:devledger-archive'"
  validations:
    - expression: |-
        request.resource.resource != 'secrets' ||
        object.metadata.name == 'devledger-archive-tls' && dyn(object).type == 'kubernetes.io/tls'
      reason: Forbidden
      message: the archive may create only the Secret that holds its certificate
    - expression: |-
        request.resource.resource != 'apiservices' || request.operation != 'UPDATE' ||
        ['service', 'insecureSkipTLSVerify', 'groupPriorityMinimum', 'versionPriority'].all(field,
          dyn(object).spec[?field] == dyn(oldObject).spec[?field])
      reason: Forbidden
      message: in its APIService's spec the archive may change only caBundle
    - expression: |-
        request.resource.resource != 'apiservices' || request.operation != 'CREATE' ||
        object.metadata.name == 'v1alpha1.history.devledger.io' &&
        dyn(object).spec.?service.?name.orValue('') == 'devledger-archive' &&
        dyn(object).spec.service.namespace == 'devledger-system' &&
        dyn(object).spec.groupPriorityMinimum == 100 && !dyn(object).spec.?insecureSkipTLSVerify.orValue(false)
      reason: Forbidden
      message: the archive may register only its own API, at its own Service
    - expression: |-
        request.resource.resource != 'persistentvolumes' ||
        dyn(oldObject).spec.?claimRef.?namespace.orValue('') == 'devledger-system' &&
        dyn(oldObject).spec.claimRef.name == 'devledger-archive' &&
        dyn(object).spec.persistentVolumeReclaimPolicy == 'Retain' &&
        [dyn(object).spec, dyn(oldObject).spec].all(spec, spec.all(field,
          field == 'persistentVolumeReclaimPolicy' || dyn(object).spec[?field] == dyn(oldObject).spec[?field])) &&
        object.?metadata.?labels == oldObject.?metadata.?labels &&
        object.?metadata.?annotations == oldObject.?metadata.?annotations &&
        object.?metadata.?finalizers == oldObject.?metadata.?finalizers &&
        object.?metadata.?ownerReferences == oldObject.?metadata.?ownerReferences
      reason: Forbidden
      message: the archive may only set the reclaim policy of its own volume to Retain
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: devledger-archive
  labels:
    app.kubernetes.io/name: devledger
spec:
  policyName: devledger-archive
  validationActions: [Deny]
