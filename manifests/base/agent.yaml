# Written by `make generate`. Do not edit.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: devledger-agent
  namespace: "devledger-system"
  labels:
    app.kubernetes.io/name: devledger
    app.kubernetes.io/component: agent
spec:
  # No surge: two agents on one node would take each other's sockets.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: devledger
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: devledger
    spec:
      serviceAccountName: devledger-agent
      # The webhook's Service would add DEVLEDGER_WEBHOOK_* variables, and DEVLEDGER_* variables are settings.
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      # To see who uses a device. NVIDIA's driver leaves out every process outside the caller's PID namespace.
      # The chart's value agent.inspectProcesses=false removes this.
      hostPID: true
      securityContext:
        # The kubelet's sockets and checkpoint belong to root.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: "devledger:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --node-name=$(NODE_NAME)
            - --namespace=$(POD_NAMESPACE)
            - --log-level=info
            - --log-format=json
            - --host-root=/host
            - "--kubelet-root=/var/lib/kubelet"
            - "--device-plugin-dir=/var/lib/kubelet/device-plugins"
            - --idle-after=30m
            - --proc-dir=/proc
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: metrics, containerPort: 9410}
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
              cpu: "1"
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 96Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            # To open /dev/nvidia* for NVML, and /dev/kmsg: no capability or mount gets past the device cgroup.
            # It also lets the agent look at other containers' device files.
            # The chart's value agent.nvml.enabled=false removes this.
            privileged: true
          volumeMounts:
            - name: host-0
              mountPath: "/host/run/nvidia"
              readOnly: true
              # A driver container mounts its root after the agent has started, and unmounts it to upgrade.
              mountPropagation: HostToContainer
            - name: host-1
              mountPath: "/host/usr"
              readOnly: true
              # A driver container mounts its root after the agent has started, and unmounts it to upgrade.
              mountPropagation: HostToContainer
            - {name: host-etc-cdi, mountPath: /host/etc/cdi, readOnly: true}
            - {name: host-proc-driver, mountPath: /host/proc/driver, readOnly: true}
            - {name: host-run-cdi, mountPath: /host/run/cdi, readOnly: true}
            - {name: host-run-udev, mountPath: /host/run/udev, readOnly: true}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: device-plugins, mountPath: "/var/lib/kubelet/device-plugins"}
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: plugins-registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: cdi, mountPath: /run/cdi}
            - {name: state, mountPath: /var/lib/devledger}
      volumes:
        # From the chart's agent.nvml.hostPaths, where NVML's library is found, or its agent.allowPaths.
        - {name: host-0, hostPath: {path: "/run/nvidia", type: DirectoryOrCreate}}
        # From the chart's agent.nvml.hostPaths, where NVML's library is found, or its agent.allowPaths.
        - {name: host-1, hostPath: {path: "/usr", type: Directory}}
        # udev's records; with NVML also NVIDIA's CDI specs, and the numbers of MIG devices' nodes.
        - {name: host-etc-cdi, hostPath: {path: "/etc/cdi", type: DirectoryOrCreate}}
        - {name: host-proc-driver, hostPath: {path: "/proc/driver", type: DirectoryOrCreate}}
        - {name: host-run-cdi, hostPath: {path: "/run/cdi", type: DirectoryOrCreate}}
        - {name: host-run-udev, hostPath: {path: "/run/udev", type: DirectoryOrCreate}}
        # Which devices exist, and when one comes or goes.
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        # USB and PCI identities, NUMA nodes and `idFrom`.
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        # The kubelet's checkpoint and registration socket. The agent puts its own sockets here.
        - {name: device-plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}}
        # The kubelet's PodResources socket. Under a wrong root this leaves an empty directory, and the agent starts
        # and reports it. Mounting the root itself would expose the Secrets of every pod on the node.
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}}
        # For `via: DRA`: where the kubelet looks for a driver's socket, and the runtime for a claim's files.
        - {name: plugins-registry, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /run/cdi, type: DirectoryOrCreate}}
        # The last good spec and the known devices, which must outlive the pod.
        - {name: state, hostPath: {path: "/var/lib/devledger", type: DirectoryOrCreate}}
