# devledger with pins. `make generate` renders the other files in this folder from the chart.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - pin-rbac.yaml
  - pin-policies.yaml
  - webhook.yaml
patches:
  - path: operator-patch.yaml
    target: {kind: Deployment, name: devledger-operator}
