# Three older cards, on the nodes that have them, and a namespace for the jobs that use them.
apiVersion: devledger.io/v1alpha1
kind: DeviceProfile
metadata:
  name: old-gpus
spec:
  nodeSelector: {example.com/old-cards: "true"}
  resources:
    - name: example.com/old-gpu
      env: CARD
      groups:
        - paths:
            - path: /dev/sim-v100-*
          id: "V100-{number}"
          model: Simulated V100
---
apiVersion: v1
kind: Namespace
metadata:
  name: research
