# Replace the repository and the image.
apiVersion: v1
kind: Namespace
metadata:
  name: devledger-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
  # Pruning the namespace would delete the archive's claim.
  annotations:
    kustomize.toolkit.fluxcd.io/prune: disabled
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: devledger
  namespace: devledger-system
spec:
  interval: 1h
  url: https://git.example.com/platform/devledger.git
  ref: {branch: main}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: devledger
  namespace: devledger-system
spec:
  interval: 1h
  chart:
    spec:
      chart: manifests/chart
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: devledger}
  driftDetection: {mode: enabled}
  values:
    image: {repository: registry.example.com/devledger}
    pins: {enabled: true}
