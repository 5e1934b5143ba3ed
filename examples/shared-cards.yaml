# Serves two cards through DRA, and lets pods share them by memory. docs/reference/dra.md says which gates that needs.
apiVersion: devledger.io/v1alpha1
kind: DeviceProfile
metadata:
  name: shared-gpus
spec:
  nodeSelector: {example.com/cards: shared}
  resources:
    - name: example.com/shared-gpu
      via: DRA
      shareMemory: true
      groups:
        - paths:
            - path: /dev/sim-l4
          model: Simulated L4
          attributes: {memoryMiB: 23034}
        - paths:
            - path: /dev/sim-h100
          model: Simulated H100
          attributes: {memoryMiB: 81559}
---
apiVersion: v1
kind: Namespace
metadata:
  name: sharing
