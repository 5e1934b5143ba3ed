"""The kubelet's protocols: its checkpoint, PodResources and the device plugin API."""
