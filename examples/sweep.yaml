# A team's sweep: many short runs, each on whichever card is free.
apiVersion: v1
kind: Namespace
metadata:
  name: research
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  namespace: research
spec:
  completions: 12
  parallelism: 3
  template:
    metadata:
      labels: {team: research}
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: sandbox/busybox
          imagePullPolicy: Never
          command: [sleep, "5"]
          resources:
            limits: {example.com/sim-gpu: 1}
