# Written by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    # No lower level admits the agent's host mounts.
    pod-security.kubernetes.io/enforce: privileged
