"""A stand-in for the kubelet. It speaks the kubelet's gRPC and writes its checkpoint, but no container runs."""
