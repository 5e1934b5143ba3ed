"""Maintains a DeviceBinding for each pod that has devices.

An agent reports assignments in its inventory: which container got which devices. A binding shows one pod's
assignments, under the pod's name and in its namespace. Other packages call an assignment a hold.

- `digests.py` caches a small digest of every binding.
- `plan.py` computes the desired binding of a pod, what it takes to get there, and the Events that go with it.
- `apply.py` writes one binding, after checking that its pod exists.
- `per_node.py` finds the bindings of a node that need work, and retries those that fail.
"""
