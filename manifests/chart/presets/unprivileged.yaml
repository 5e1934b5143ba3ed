# For clusters without NVIDIA GPUs: no privilege, no capability, no hostPID, and of the host's files only /dev and /sys.
agent:
  inspectProcesses: false
  nvml:
    enabled: false
