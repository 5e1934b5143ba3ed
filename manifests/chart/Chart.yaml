apiVersion: v2
name: devledger
description: Which physical device each Kubernetes pod has, and what ran on it before.
type: application
# `make generate` copies both versions from pyproject.toml.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
keywords: [gpu, device-plugin, usb]
