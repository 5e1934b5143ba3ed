# Three pods that take whichever cards are free. The last one ends at once, and its binding stays.
apiVersion: v1
kind: Pod
metadata:
  name: render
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
  name: train
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: [sh, -c, "trap exit TERM; sleep inf & wait"]
      resources:
        limits: {example.com/sim-gpu: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: quick
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: sandbox/busybox
      imagePullPolicy: Never
      command: ["true"]
      resources:
        limits: {example.com/sim-gpu: 1}
