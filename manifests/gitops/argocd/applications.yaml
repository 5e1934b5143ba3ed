# Replace the two repositories and the image.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: devledger
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/devledger.git
    targetRevision: main
    path: manifests/chart
    helm:
      valuesObject:
        image: {repository: registry.example.com/devledger}
        createNamespace: true
        pins: {enabled: true}
  destination: {server: "https://kubernetes.default.svc", namespace: devledger-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true]
---
# Your DeviceProfiles and DeviceInventories.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: devices
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/cluster.git
    targetRevision: main
    path: devices
  destination: {server: "https://kubernetes.default.svc"}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true, SkipDryRunOnMissingResource=true]
    # The first attempts may come before the CRDs.
    retry: {limit: 10}
