# The agent may use the SecurityContextConstraints `privileged`. The operator and the archive fit `restricted-v2`.
openshift: true
agent:
  # SELinux is enforcing, and would keep an agent without NVML's privilege from the kubelet's sockets.
  seLinuxOptions: {type: spc_t}
