{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
    # No lower level admits the agent's host mounts.
    pod-security.kubernetes.io/enforce: privileged
    {{- if .Values.openshift }}
    # OpenShift would otherwise manage the label above.
    security.openshift.io/scc.podSecurityLabelSync: "false"
    {{- end }}
  # Deleting the namespace would delete the archive's claim.
  annotations:
    {{- include "devledger.keep" . | nindent 4 }}
{{- end }}
{{- if .Values.criticalPodQuota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: devledger-critical-pods
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
