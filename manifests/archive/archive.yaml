# Written by `make generate`. Do not edit.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: archive
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
# No APIService is listed. One without a backend blocks the deletion of every namespace, and a GitOps tool would keep
# putting it back. The archive registers it once it can answer, and the operator withdraws it when the archive cannot.
apiVersion: v1
kind: Service
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: archive
spec:
  selector:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: archive
  ports:
    - {name: https, port: 443, targetPort: archive}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: devledger-archive
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: archive
spec:
  replicas: 1
  # The database has one writer. The nodes' histories bridge the pause.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: devledger
      app.kubernetes.io/component: archive
  template:
    metadata:
      labels:
        app.kubernetes.io/component: archive
        app.kubernetes.io/name: devledger
    spec:
      serviceAccountName: devledger-archive
      # The webhook's Service would add DEVLEDGER_WEBHOOK_* variables, and DEVLEDGER_* variables are settings.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: archive
          image: "devledger:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - archive
            - --namespace=$(POD_NAMESPACE)
            - --log-level=info
            - --log-format=json
            - --retention=365d
            - --retain-claim=devledger-archive
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            # SQLite sorts in files, which may be too large for /tmp.
            - {name: SQLITE_TMPDIR, value: /var/lib/devledger}
          ports:
            - {name: metrics, containerPort: 9412}
            - {name: archive, containerPort: 9444}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "2"
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 160Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /var/lib/devledger}
      volumes:
        # The serving key is written here, and so never reaches the node's disk.
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
        - name: data
          persistentVolumeClaim: {claimName: "devledger-archive"}
