{{- /* `helm upgrade --reuse-values` from a release without the archive gives no such values. */}}
{{- if (.Values.archive).enabled }}
{{- $archive := .Values.archive }}
{{- $sqlite := not $archive.databaseSecret.name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: devledger-archive
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "archive" | nindent 4 }}
spec:
  replicas: 1
  # The database has one writer. The nodes' histories bridge the pause.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "devledger.selector" "archive" | nindent 6 }}
  template:
    metadata:
      {{- include "devledger.podMetadata" (list . "archive") | nindent 6 }}
    spec:
      {{- include "devledger.podSettings" (list . "archive") | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: archive
          image: {{ include "devledger.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - archive
            - --namespace=$(POD_NAMESPACE)
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            - --retention={{ $archive.retention }}
            {{- range $archive.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            {{- if $sqlite }}
            # SQLite sorts in files, which may be too large for /tmp.
            - {name: SQLITE_TMPDIR, value: /var/lib/devledger}
            {{- else }}
            - name: DEVLEDGER_DATABASE_URL
              valueFrom:
                secretKeyRef: {{ toJson $archive.databaseSecret }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9412}
            - {name: archive, containerPort: 9444}
          {{- include "devledger.probes" . | nindent 10 }}
          resources:
            {{- toYaml $archive.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $sqlite }}
            - {name: data, mountPath: /var/lib/devledger}
            {{- end }}
      volumes:
        # The serving key is written here, and so never reaches the node's disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
        {{- if $sqlite }}
        - name: data
          persistentVolumeClaim: {claimName: {{ $archive.volume.existingClaim | default "devledger-archive" | quote }}}
        {{- end }}
{{- if and $sqlite (not $archive.volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: devledger-archive
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "archive" | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteOnce]
  {{- with $archive.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $archive.volume.size }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: devledger-archive
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "archive" | nindent 4 }}
spec:
  selector:
    {{- include "devledger.selector" "archive" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: archive}
---
# The archive fills in caBundle. It is left out here so that applying this again does not empty it.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1alpha1.history.devledger.io
  labels:
    {{- include "devledger.selector" "archive" | nindent 4 }}
spec:
  group: history.devledger.io
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 10
  service: {name: devledger-archive, namespace: {{ quote .Release.Namespace }}, port: 443}
{{- end }}
