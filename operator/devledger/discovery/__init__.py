"""From a host's /dev, sysfs and NVML to devices. Knows no Kubernetes."""
