"""A stand-in for the kubelet. It speaks the kubelet's gRPC and writes its checkpoint, but no container runs.

kubelet         the main loop, which watches pods and reports the status of pods and of the Node
plugins         registers device plugins, and calls them
allocation      chooses each container's devices, and keeps the checkpoint
pod_resources   serves the PodResources API
pods            works out what a pod's status would be if its commands really ran
"""
