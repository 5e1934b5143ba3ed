# List this folder under `components` in an overlay of your own, to install without the archive.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: devledger-(archive|hold-reader|operator-suspects)}
    patch: |-
      $patch: delete
      kind: Any
      metadata: {name: any}
