"""Creates and deletes each node's DeviceInventory, and maintains the operator's part of its status.

- `packed.py` caches every inventory in compressed form.
- `uptake.py` extracts from an inventory which profiles its agent has read, and with what result.
- `leases.py` reads the agents' Leases, from which `liveness.py` tells which agents have gone silent.
- `plan.py` computes the conditions, and `node_labels.py` the labels of the Node.
- `apply.py` writes them, and `histories.py` closes the history of a node that has gone.
"""
