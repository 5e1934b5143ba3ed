{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: devledger-operator
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "operator" | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "devledger.selector" "operator" | nindent 6 }}
  template:
    metadata:
      {{- include "devledger.podMetadata" (list . "operator") | nindent 6 }}
    spec:
      {{- include "devledger.podSettings" (list . "operator") | nindent 6 }}
      # A preference, so that a cluster of one node runs both replicas.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "devledger.selector" "operator" | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}{{/* OpenShift assigns IDs from the namespace's range, and refuses others. */}}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "devledger.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --identity=$(POD_NAME)
            - --namespace=$(POD_NAMESPACE)
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            - --disruption-budget={{ $operator.disruptionBudget }}
            {{- range $operator.copyLabels }}
            - {{ print "--copy-label=" . | quote }}
            {{- end }}
            {{- if .Values.pins.enabled }}
            - --pins
            {{- with .Values.pins.keepPeriod }}
            - --keep-period={{ . }}
            {{- end }}
            {{- end }}
            {{- range $operator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: metrics, containerPort: 9411}
            {{- if .Values.pins.enabled }}
            - {name: webhook, containerPort: 9443}
            {{- end }}
          {{- include "devledger.probes" . | nindent 10 }}
          resources:
            {{- toYaml $operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # The webhook's key is written here, and so never reaches the node's disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
{{- if gt (int $operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: devledger-operator
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "operator" | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "devledger.selector" "operator" | nindent 6 }}
{{- end }}
