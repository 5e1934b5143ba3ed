# A test for cordoned cards. It never runs by itself: `devledger uncordon ID --after-test gpu-burn` runs it on that card.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gpu-burn
  namespace: devledger-system
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: sandbox/busybox
              imagePullPolicy: Never
              command: [sleep, "2"]  # A real test goes here, and passes by exiting with 0.
              resources:
                limits: {example.com/sim-gpu: 1}
