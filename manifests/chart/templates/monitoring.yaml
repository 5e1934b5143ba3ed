{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "devledger.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: devledger-metrics-reader
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
{{ include "devledger.grant" (list . "ClusterRole" "devledger-metrics-reader" "metrics-reader") }}
---
# Kubernetes fills in the token. A scrape is plain HTTP, so it must not carry Prometheus's own token, which can do more.
apiVersion: v1
kind: Secret
metadata:
  name: devledger-metrics-reader
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: devledger-metrics-reader
type: kubernetes.io/service-account-token
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: devledger
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "devledger.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
      # A binding's namespace, pod and container are those of the device's holder, not of the agent.
      honorLabels: true
      authorization:
        credentials: {name: devledger-metrics-reader, key: token}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: devledger
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: devledger-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  devledger.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
{{- with $monitoring.allowedNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: devledger
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "devledger.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "devledger.labels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- if $.Values.pins.enabled }}
    # The API server is not a pod, so no selector can name it.
    - ports: [{port: webhook}]
    {{- end }}
    {{- if ($.Values.archive).enabled }}
    - ports: [{port: archive}]
    {{- end }}
{{- end }}
