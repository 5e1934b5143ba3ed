apiVersion: v2
name: devledger
description: Which physical device each Kubernetes pod has, and what ran on it before.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
keywords: [gpu, device-plugin, usb]
