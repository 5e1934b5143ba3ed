criticalPodQuota: true
agent:
  nvml:
    hostPaths: [/home/kubernetes/bin]
