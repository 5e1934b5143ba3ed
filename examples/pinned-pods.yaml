# A pod that chooses its card, and one that names a card that no node has. The second waits, and says why.
apiVersion: v1
kind: Pod
metadata:
  name: pinned
  annotations:
    devledger.io/use: SIM-5
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        limits: {example.com/sim-gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: mistyped
  annotations:
    devledger.io/use: SIM-55
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        limits: {example.com/sim-gpu: 1}
