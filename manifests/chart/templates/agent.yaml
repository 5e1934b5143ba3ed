{{- $agent := .Values.agent }}
{{- $podResources := print $agent.kubeletRoot "/pod-resources" | clean }}
{{- $registry := print $agent.kubeletRoot "/plugins_registry" | clean }}
{{- $readsKernelLog := and $agent.kernelLog $agent.nvml.enabled }}
{{- $inspectsProcesses := and $agent.inspectProcesses $agent.nvml.enabled }}
{{- /* Further host directories to read. One that lies inside another needs no mount of its own. */}}
{{- $covered := list "/dev" "/sys" }}
{{- $hostPaths := list }}
{{- range $path := concat (ternary $agent.nvml.hostPaths list $agent.nvml.enabled) $agent.allowPaths | sortAlpha }}
  {{- $inside := false }}
  {{- range concat $covered $hostPaths }}
    {{- $inside = or $inside (eq . "/") (hasPrefix (print . "/") (print (clean $path) "/")) }}
  {{- end }}
  {{- if not $inside }}{{ $hostPaths = append $hostPaths (clean $path) }}{{ end }}
{{- end }}
{{- /* What else the sources read, by its place below /host, unless it lies in one of those. */}}
{{- $records := dict "/run/udev" "/run/udev" }}
{{- if $agent.nvml.enabled }}
  {{- $records = merge $records (dict "/etc/cdi" $agent.nvml.cdiDir "/run/cdi" "/run/cdi" "/proc/driver" "/proc/driver") }}
{{- end }}
{{- range $place := keys $records }}
  {{- range $hostPaths }}
    {{- if or (eq . "/") (hasPrefix (print . "/") (print $place "/")) }}{{ $_ := unset $records $place }}{{ end }}
  {{- end }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: devledger-agent
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "devledger.selector" "agent" | nindent 4 }}
spec:
  # No surge: two agents on one node would take each other's sockets.
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $agent.maxUnavailable }}, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "devledger.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "devledger.podMetadata" (list . "agent") | nindent 6 }}
    spec:
      {{- include "devledger.podSettings" (list . "agent") | nindent 6 }}
      {{- if $inspectsProcesses }}
      # To see who uses a device. NVIDIA's driver leaves out every process outside the caller's PID namespace.
      # The chart's value agent.inspectProcesses=false removes this.
      hostPID: true
      {{- end }}
      securityContext:
        # The kubelet's sockets and checkpoint belong to root.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        {{- with $agent.seLinuxOptions }}
        seLinuxOptions:
          {{- toYaml . | nindent 10 }}
        {{- end }}
      containers:
        - name: agent
          image: {{ include "devledger.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --node-name=$(NODE_NAME)
            - --namespace=$(POD_NAMESPACE)
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
            - --host-root=/host
            - {{ print "--kubelet-root=" $agent.kubeletRoot | quote }}
            - {{ print "--device-plugin-dir=" $agent.devicePluginDir | quote }}
            - --idle-after={{ $agent.idleAfter }}
            {{- range .Values.operator.copyLabels }}
            - {{ print "--copy-label=" . | quote }}
            {{- end }}
            {{- range $agent.allowPaths }}
            - {{ print "--allow-path=" . | quote }}
            {{- end }}
            {{- if $agent.nvml.enabled }}
            {{- range $agent.nvml.driverRoots }}
            - {{ print "--driver-root=" . | quote }}
            {{- end }}
            {{- end }}
            {{- if not $readsKernelLog }}
            - --kernel-log=
            {{- end }}
            - --proc-dir={{ if $inspectsProcesses }}/proc{{ end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: metrics, containerPort: 9410}
          {{- include "devledger.probes" . | nindent 10 }}
          resources:
            {{- toYaml $agent.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $agent.nvml.enabled }}
            # To open /dev/nvidia* for NVML, and /dev/kmsg: no capability or mount gets past the device cgroup.
            # It also lets the agent look at other containers' device files.
            # The chart's value agent.nvml.enabled=false removes this.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- end }}
          volumeMounts:
            {{- range $index, $path := $hostPaths }}
            - name: host-{{ $index }}
              mountPath: {{ print "/host" $path | clean | quote }}
              readOnly: true
              # A driver container mounts its root after the agent has started, and unmounts it to upgrade.
              mountPropagation: HostToContainer
            {{- end }}
            {{- range $place, $_ := $records }}
            - {name: host{{ replace "/" "-" $place }}, mountPath: /host{{ $place }}, readOnly: true}
            {{- end }}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: device-plugins, mountPath: {{ quote $agent.devicePluginDir }}}
            - {name: pod-resources, mountPath: {{ quote $podResources }}, readOnly: true}
            - {name: plugins-registry, mountPath: {{ quote $registry }}}
            - {name: cdi, mountPath: /run/cdi}
            - {name: state, mountPath: /var/lib/devledger}
      volumes:
        {{- range $index, $path := $hostPaths }}
        # From the chart's agent.nvml.hostPaths, where NVML's library is found, or its agent.allowPaths.
        - {name: host-{{ $index }}, hostPath: {path: {{ quote $path }}, type: {{ ternary "DirectoryOrCreate" "Directory" (hasPrefix "/run/" $path) }}}}
        {{- end }}
        # udev's records; with NVML also NVIDIA's CDI specs, and the numbers of MIG devices' nodes.
        {{- range $place, $path := $records }}
        - {name: host{{ replace "/" "-" $place }}, hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}}
        {{- end }}
        # Which devices exist, and when one comes or goes.
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        # USB and PCI identities, NUMA nodes and `idFrom`.
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        # The kubelet's checkpoint and registration socket. The agent puts its own sockets here.
        - {name: device-plugins, hostPath: {path: {{ quote $agent.devicePluginDir }}, type: Directory}}
        # The kubelet's PodResources socket. Under a wrong root this leaves an empty directory, and the agent starts
        # and reports it. Mounting the root itself would expose the Secrets of every pod on the node.
        - {name: pod-resources, hostPath: {path: {{ quote $podResources }}, type: DirectoryOrCreate}}
        # For `via: DRA`: where the kubelet looks for a driver's socket, and the runtime for a claim's files.
        - {name: plugins-registry, hostPath: {path: {{ quote $registry }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /run/cdi, type: DirectoryOrCreate}}
        # The last good spec and the known devices, which must outlive the pod.
        - {name: state, hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}}
