"""Predicts what an edit of DeviceProfiles and DeviceInventories would do to the live cluster.

The command cannot look at a node's hardware. So it reconstructs each host from its inventory, and runs the agent's own
sources on that host twice: with the current spec and with the edited one. The difference is the effect of the edit.

    query.py           reads the cluster, and finds the nodes that the edit affects
    forecast.py        turns one node's trial into effects on devices, their holders and `expect`
    move_to_dra.py     the wait for plain limits that Kubernetes 1.34 causes when a resource moves to DRA
    trial.py           runs the two surveys for one node, and notes what they cannot show
    comparison.py      matches the surveyed devices with the rows of the inventory
    reconstruction.py  rebuilds a host's /dev and /sys from its inventory
    memory_host.py     the in-memory file tree that holds the reconstruction

Only `query.py` does I/O.
"""
