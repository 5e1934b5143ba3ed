# The archive alone. ../ and ../pins include it. `make generate` renders the other files in this folder from the chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
images:
  - name: devledger
    newName: devledger # The image that you pushed. Set it here only to apply this folder by itself.
resources:
  - archive-rbac.yaml
  - archive.yaml
