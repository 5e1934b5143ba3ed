# devledger without pins; pins/ is the same with them. The image's name is in base/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
