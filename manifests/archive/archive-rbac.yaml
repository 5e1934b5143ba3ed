# Written by `make generate`. Do not edit.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
---
# The policy devledger-archive narrows its rights to write.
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
kind: Role
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [devledger-archive-tls], verbs: [get, update]}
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
# Unchecked, these rights would let the archive send the API server's calls elsewhere, or mint a token for the agent.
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
      - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [apiservices]}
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
        request.resource.resource == 'secrets' ||
        ['service', 'insecureSkipTLSVerify', 'groupPriorityMinimum', 'versionPriority'].all(field,
          dyn(object).spec[?field] == dyn(oldObject).spec[?field])
      reason: Forbidden
      message: in its APIService's spec the archive may change only caBundle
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
