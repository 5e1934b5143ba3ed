# Written by `make generate`. Do not edit.
# Part of the stock roles view, edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-binding-reader
  labels:
    app.kubernetes.io/name: devledger
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [devledger.io], resources: [devicebindings], verbs: [get, list, watch]}
---
# Bound to nobody: inventories and histories name the pods of every namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-cluster-reader
  labels:
    app.kubernetes.io/name: devledger
rules:
  - apiGroups: [devledger.io]
    resources: [deviceinventories, deviceprofiles, devicehistories, devicebindings, devicecordons]
    verbs: [get, list, watch]
  - {apiGroups: [history.devledger.io], resources: ["*"], verbs: [list]}
  # By this role the commands tell an archive that is down from one that is not installed.
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [devledger-archive], verbs: [get]}
---
# For Prometheus: the agents' series that name pods. The API server has no such subresource, so this allows nothing there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-metrics-reader
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [devledger.io], resources: [devicebindings/metrics], verbs: [get]}
---
# Bound to nobody: for whoever is on call. A drain evicts pods of any namespace, but gives no device to anybody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-cordoner
  labels:
    app.kubernetes.io/name: devledger
rules:
  - {apiGroups: [devledger.io], resources: [devicecordons], verbs: [get, list, watch, create, update, patch, delete]}
  - {apiGroups: [devledger.io], resources: [deviceinventories], verbs: [get, list, watch]}
---
# Bound to nobody: whoever writes a spec can give any of a node's devices, its disks included, to a pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-spec-writer
  labels:
    app.kubernetes.io/name: devledger
rules:
  - apiGroups: [devledger.io]
    resources: [deviceinventories, deviceprofiles]
    verbs: [get, list, watch, create, update, patch, delete]
