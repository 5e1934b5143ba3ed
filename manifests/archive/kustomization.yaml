# The archive alone, to apply after ../ or ../pins. `make generate` renders the other files in this folder from the chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
images:
  - name: devledger
    newName: devledger # The image that you pushed.
resources:
  - archive-rbac.yaml
  - archive.yaml
