# Written by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    # No lower level admits the agent's host mounts.
    pod-security.kubernetes.io/enforce: privileged
  # Deleting the namespace would delete the archive's claim.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: devledger-critical-pods
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
