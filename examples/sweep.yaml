# Fifteen runs, each on whichever card is free. The command plays the fault: it fails where it gets V100-2.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  namespace: research
spec:
  completionMode: Indexed
  completions: 15
  parallelism: 3
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: sandbox/busybox
          imagePullPolicy: Never
          command: [sh, -c, "[ $CARD = V100-2 ] && exit 1; sleep 1"]
          resources:
            limits: {example.com/old-gpu: 1}
