{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "devledger.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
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
