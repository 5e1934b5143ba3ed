# Written by `make generate`. Do not edit.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --pins
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --keep-period=60s
- op: add
  path: /spec/template/spec/containers/0/ports/-
  value:
    name: webhook
    containerPort: 9443
