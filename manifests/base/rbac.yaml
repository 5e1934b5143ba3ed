# Written by `make generate`. Do not edit.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devledger-agent
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devledger-operator
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
---
# The policy devledger-agent narrows every write to the agent's own node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-agent
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [devledger.io], resources: [deviceinventories, deviceprofiles, devicecordons], verbs: [list, watch]}
  - {apiGroups: [devledger.io], resources: [deviceinventories/status], verbs: [patch]}
  - {apiGroups: [devledger.io], resources: [devicehistories], verbs: [get, list, watch, create, update]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules], verbs: [list, watch]}
  # To check the token of whoever asks for the metrics that name pods.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
# The policies devledger-operator-* narrow its writes to Nodes, inventories, DeviceClasses and DeviceTaintRules.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-operator
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [devledger.io], resources: [deviceinventories], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [devledger.io], resources: [deviceinventories/status], verbs: [patch]}
  - {apiGroups: [devledger.io], resources: [deviceprofiles], verbs: [list, watch]}
  - {apiGroups: [devledger.io], resources: [devicecordons], verbs: [list, watch, create, delete]}
  - {apiGroups: [devledger.io], resources: [deviceprofiles/status, devicecordons/status], verbs: [patch]}
  - {apiGroups: [devledger.io], resources: [devicebindings], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [devledger.io], resources: [devicehistories], verbs: [get, list, create, update, patch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceslices], verbs: [list]}
  # To enforce a cordon beside another DRA driver or device plugin.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, watch, create, delete]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], resourceNames: [devledger-blocker], verbs: [get]}
  # To withdraw the API of an archive that is down, or that has been removed.
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1alpha1.history.devledger.io], verbs: [get, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devledger-agent
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: devledger-agent}
subjects:
  - {kind: ServiceAccount, name: devledger-agent, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: devledger-operator
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: devledger-operator}
subjects:
  - {kind: ServiceAccount, name: devledger-operator, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devledger-agent
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devledger-operator
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [devledger-operator], verbs: [update]}
  - {apiGroups: [devledger.io], resources: [devicehandlers], verbs: [list, watch]}
  - {apiGroups: [devledger.io], resources: [devicehandlers/status], verbs: [patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, patch]}
  # For the tests of cordoned devices. The policies in retest-policies.yaml narrow these rights.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get, create]}
  # For blocker pods and stand-ins. The policies in operator-pods.yaml narrow these rights.
  - {apiGroups: [""], resources: [pods], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: devledger-agent
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: devledger-agent}
subjects:
  - {kind: ServiceAccount, name: devledger-agent, namespace: "devledger-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: devledger-operator
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: devledger-operator}
subjects:
  - {kind: ServiceAccount, name: devledger-operator, namespace: "devledger-system"}
