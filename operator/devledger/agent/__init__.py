"""The agent: the process on each node that combines what the host, the kubelet and the API server report.

    main.py       builds the parts below and runs them
    settings.py   the flags
    observers/    keep the agent's inputs current
    loop.py       turns the inputs into the next snapshot of the node
    recovery.py   finds out what ran on the node while no agent did

These read the snapshot:

    publisher.py  writes the status of the node's DeviceInventory
    history.py    writes the node's DeviceHistory
    state/        saves the snapshot on the host's disk
    metrics.py    serves the Prometheus metrics; activity_metrics.py has those of what pods do with their devices

`heartbeat.py` renews the Lease that tells the operator that the agent is alive.
"""
