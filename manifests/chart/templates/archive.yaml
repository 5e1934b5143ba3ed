{{- /* `helm upgrade --reuse-values` from a release without the archive gives no such values. */}}
{{- if (.Values.archive).enabled }}
{{- $archive := .Values.archive }}
{{- $sqlite := not $archive.databaseSecret.name }}
{{- $ca := $archive.databaseCA | default dict }}
{{- if and $ca.configMap $ca.secret }}{{ fail "archive.databaseCA: name a configMap or a secret, not both" }}{{ end }}
{{- $hasCA := and (not $sqlite) (or $ca.configMap $ca.secret) }}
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
        {{- if not .Values.openshift }}{{/* OpenShift assigns IDs from the namespace's range, and refuses others. */}}
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        {{- end }}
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
            {{- if and $sqlite $archive.volume.retain }}
            - --retain-claim={{ include "devledger.archiveClaim" . }}
            {{- end }}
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
            {{- if $hasCA }}
            - {name: PGSSLROOTCERT, value: /etc/devledger/database/ca.crt}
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
            {{- if $hasCA }}
            - {name: database-ca, mountPath: /etc/devledger/database, readOnly: true}
            {{- end }}
      volumes:
        # The serving key is written here, and so never reaches the node's disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
        {{- if $sqlite }}
        - name: data
          persistentVolumeClaim: {claimName: {{ include "devledger.archiveClaim" . | quote }}}
        {{- end }}
        {{- if $hasCA }}
        - name: database-ca
          {{- if $ca.secret }}
          secret:
            secretName: {{ quote $ca.secret }}
          {{- else }}
          configMap:
            name: {{ quote $ca.configMap }}
          {{- end }}
            items: [{key: {{ $ca.key | default "ca.crt" | quote }}, path: ca.crt}]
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
    {{- include "devledger.keep" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $archive.volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $archive.volume.size }}}
{{- end }}
---
# No APIService is listed. One without a backend blocks the deletion of every namespace, and a GitOps tool would keep
# putting it back. The archive registers it once it can answer, and the operator withdraws it when the archive cannot.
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
{{- end }}
