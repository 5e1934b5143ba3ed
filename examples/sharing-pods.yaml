# Two pods that choose a card of shared-cards.yaml by its model, and each take a share of its memory.
apiVersion: v1
kind: Pod
metadata:
  name: chat
  namespace: sharing
  annotations:
    devledger.io/select: model=*H100*
    devledger.io/memory: 50Gi
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        limits: {example.com/shared-gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: embed
  namespace: sharing
  annotations:
    devledger.io/select: model=*H100*
    devledger.io/memory: 20Gi
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        limits: {example.com/shared-gpu: 1}
