# Written by `make generate`. Do not edit.
# The policies devledger-operator-pods, -nominations, -victims, -claims and -webhook narrow these rights.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-operator-pins
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [pods, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  # To choose the pods that a pinned pod preempts, and to check that it can then run.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, create, delete]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [devledger-pins]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devledger-operator-pins
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: devledger-operator-pins}
subjects:
  - {kind: ServiceAccount, name: devledger-operator, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devledger-operator-pins
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [devledger-webhook-tls], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: devledger-operator-pins
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: devledger-operator-pins}
subjects:
  - {kind: ServiceAccount, name: devledger-operator, namespace: "devledger-system"}
