# For clusters without NVIDIA GPUs: no privilege, no capability, and of the host's files only /dev and /sys.
agent:
  nvml:
    enabled: false
