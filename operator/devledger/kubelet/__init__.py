"""The kubelet's protocols and files. This package reads and speaks them, and decides nothing.

What the kubelet and the scheduler have allocated:

    allocation.py    a container's kubelet IDs, whichever record they were read from
    checkpoint.py    the kubelet's checkpoint file
    podresources.py  the PodResources API
    claim.py         the devices of a ResourceClaim

How devledger gives devices to containers:

    plugin.py        the device plugin API
    dra_plugin.py    the DRA plugin API
    cdi.py           the CDI specs from which the container runtime takes a claim's devices

`channel.py` makes gRPC calls over the kubelet's sockets, and `proto/` has the messages.
"""
