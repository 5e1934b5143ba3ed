{{- if .Values.pins.enabled }}
# The policies devledger-operator-pods, -nominations, -victims, -claims and -webhook narrow these rights.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: devledger-operator-pins
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  # To choose the pods that a pinned pod preempts, and to check that it can then run.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, create, delete]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [devledger-pins]
    verbs: [get, patch]
---
{{ include "devledger.grant" (list . "ClusterRole" "devledger-operator-pins" "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: devledger-operator-pins
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [devledger-webhook-tls], verbs: [get, update]}
---
{{ include "devledger.grant" (list . "Role" "devledger-operator-pins" "operator") }}
{{- end }}
