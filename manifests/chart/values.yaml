image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: devledger
  # Empty means the chart's appVersion.
  tag: ""
  # Takes the tag's place.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Render the namespace with its Pod Security label. For `helm template`; `helm install` needs the namespace beforehand.
createNamespace: false

# The CRDs are upgraded with the release. They stay after an uninstall, and so does every spec.
installCRDs: true

# Let pods choose their devices. This adds a webhook, which only pods with a pin reach.
pins:
  enabled: false
  # How long the devices of a pinned StatefulSet or Deployment are kept for its next pod after the last one has ended.
  keepPeriod: 60s

log:
  level: info
  format: json

# GKE admits the system-*-critical priority classes outside kube-system only under a quota.
criticalPodQuota: false

# Fit OpenShift's SecurityContextConstraints. presets/openshift.yaml sets this.
openshift: false

agent:
  # The kubelet's --root-dir. presets/ has it for k0s and MicroK8s.
  kubeletRoot: /var/lib/kubelet
  # The kubelet keeps this in one place, whatever its root.
  devicePluginDir: /var/lib/kubelet/device-plugins
  # Holds the last good spec, so that devices are served while the API server is down.
  stateDir: /var/lib/devledger
  # Host directories besides /dev from which a spec may give paths to pods.
  allowPaths: []
  # Read Xids and other errors of devices from the kernel log.
  # Only a privileged container can open the log, so this is off without nvml.enabled.
  kernelLog: true
  # Look at the host's processes, to verify bindings, to find strangers and idle holders, and to tell whose process had an
  # Xid. This sets hostPID. It takes a privileged container, so it is off without nvml.enabled.
  inspectProcesses: true
  # A held device that does no work for this long is reported as idle. It needs inspectProcesses.
  idleAfter: 30m
  nvml:
    # NVML opens /dev/nvidia*, which a container may do only if it is privileged or holds the GPUs itself.
    # With false the agent is unprivileged and has no capabilities. Other plugins' GPUs are still listed, by ID alone.
    enabled: true
    # Host directories, mounted read-only, in which the driver's library is found: a distribution's packages, and GPU
    # Operator's driver container. presets/gke.yaml has GKE's. Each must exist on every node, unless it is below /run.
    hostPaths: [/usr, /run/nvidia]
    # Further places to look for the library, each inside one of hostPaths.
    driverRoots: []
    # The host's lasting CDI specs. It is made if it is missing, so name another where /etc is read-only, as on Talos.
    cdiDir: /etc/cdi
  priorityClassName: system-node-critical
  maxUnavailable: 10%
  nodeSelector:
    kubernetes.io/os: linux
  # Nodes with devices are usually tainted.
  tolerations:
    - operator: Exists
  affinity: {}
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {cpu: "1", memory: 256Mi}
  # Where SELinux is enforcing, an unprivileged agent needs {type: spc_t} to reach the kubelet's sockets.
  seLinuxOptions: {}
  podAnnotations: {}
  podLabels: {}
  extraArgs: []

operator:
  replicas: 2
  # How many nodes may be tainted, and how many devices may have evictions or handlers' cordons: a number or a percentage.
  disruptionBudget: 10%
  # Pod labels to copy to bindings and to the history, beside the default ones. KEY- leaves one of those out.
  copyLabels: []
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    # Only the operator removes this taint, so the taint must not keep it from running.
    - {key: status-taint.cluster-autoscaler.kubernetes.io/devledger, operator: Exists, effect: NoSchedule}
  affinity: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "2", memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  extraArgs: []

# Keeps holds and hardware changes in a database, and lets tenants see their own.
archive:
  enabled: true
  # How long a hold is kept after its end, in days (d) or hours (h).
  retention: 365d
  # For PostgreSQL: a Secret in the release's namespace, and its key that holds postgresql://USER:PASSWORD@HOST/DATABASE.
  databaseSecret: {name: "", key: url}
  # The CA that signed PostgreSQL's certificate, if the system's CAs did not: a ConfigMap or a Secret, and its key.
  databaseCA: {configMap: "", secret: "", key: ca.crt}
  # Without a databaseSecret, SQLite on this volume. It stays after an uninstall.
  volume:
    size: 10Gi
    # Empty means the cluster's default class. SQLite needs a block device, not NFS.
    storageClassName: ""
    # A claim of your own, in place of the chart's.
    existingClaim: ""
    # Set the PersistentVolume's reclaim policy to Retain, so that the data outlives the claim and the namespace.
    # Helm, Argo CD and Flux keep the claim anyway. The kustomize manifests set this, since `kubectl delete` does not.
    retain: false
  priorityClassName: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  resources:
    requests: {cpu: 50m, memory: 160Mi}
    limits: {cpu: "2", memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  extraArgs: []

monitoring:
  # These two need the Prometheus Operator's CRDs. The PodMonitor brings a token that can only read the metrics.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap that Grafana's dashboard sidecar loads.
  dashboard: false
  # Added to those three, for Prometheus's selectors.
  labels: {}
  interval: 30s
  # With namespaces listed here, a NetworkPolicy lets only them scrape.
  allowedNamespaces: []
