# A team's long Job, which is retried once if it fails.
apiVersion: v1
kind: Namespace
metadata:
  name: vision
---
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  namespace: vision
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {team: vision}
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: sandbox/busybox
          imagePullPolicy: Never
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
          resources:
            limits: {example.com/sim-gpu: 1}
