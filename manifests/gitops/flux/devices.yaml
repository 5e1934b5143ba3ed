# Applies your DeviceProfiles and DeviceInventories from ./devices. Health check expressions need Flux 2.5.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: devices
  namespace: flux-system
spec:
  interval: 1h
  # The first attempts may come before the CRDs.
  retryInterval: 30s
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./devices
  prune: true
  wait: true
  timeout: 3m
  healthCheckExprs:
    - apiVersion: devledger.io/v1alpha1
      kind: DeviceInventory
      failed: >-
        has(status.conditions) && status.conditions.exists(c, c.type == 'Ready' &&
        c.observedGeneration == metadata.generation && c.status == 'False' && c.reason != 'WaitingForAgent')
      current: >-
        has(status.conditions) && status.conditions.exists(c, c.type == 'Ready' &&
        c.observedGeneration == metadata.generation && c.status == 'True')
    - apiVersion: devledger.io/v1alpha1
      kind: DeviceProfile
      failed: >-
        has(status.conditions) && status.conditions.exists(c, c.type == 'Ready' &&
        c.observedGeneration == metadata.generation && c.status == 'False')
      current: >-
        has(status.conditions) && status.conditions.exists(c, c.type == 'Ready' &&
        c.observedGeneration == metadata.generation && c.status == 'True')
