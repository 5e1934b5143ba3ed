"""The node process, which joins discovery, the kubelet and the cluster."""
