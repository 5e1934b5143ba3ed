# Serves each node's /dev/sim0, /dev/sim1, ... to pods as SIM-0, SIM-1, ...
apiVersion: devledger.io/v1alpha1
kind: DeviceProfile
metadata:
  name: sim-gpus
spec:
  resources:
    - name: example.com/sim-gpu
      env: SIM_VISIBLE_DEVICES
      groups:
        - paths:
            - path: /dev/sim[0-9]*
          id: "SIM-{number}"
          controlPaths: [/dev/simctl]
          model: Simulated A100
          attributes: {memoryMiB: 40960}
