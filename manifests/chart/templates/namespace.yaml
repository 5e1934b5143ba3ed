{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
    # No lower level admits the agent's host mounts.
    pod-security.kubernetes.io/enforce: privileged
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
