# `make generate` renders the other files in this folder from the chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
images:
  - name: devledger
    newName: devledger # The image that you pushed.
resources:
  - ../chart/definitions
  - namespace.yaml
  - rbac.yaml
  - user-roles.yaml
  - policies.yaml
  - operator-pods.yaml
  - retest-policies.yaml
  - operator.yaml
  - agent.yaml
  - ../archive # Remove this line to install without the archive.
