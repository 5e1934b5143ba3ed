"""The operator: it turns what the agents report into bindings, conditions, Events and reactions.

Most folders have a pure `plan.py`, which says what the cluster should look like, and an `apply.py`, which writes the
difference.

- `main.py` wires everything together, and `settings.py` has the flags. Start reading there.
- `caches.py` is what the operator remembers of the cluster. `kopf_app.py` and `node_cache.py` help to fill it.
- `reconciler.py` reconciles one node, and `sweep.py` periodically repairs what the watches have missed.
- `bindings/`, `inventories/`, `cordons/`, `profiles/`, `handlers/` and `device_classes.py` each maintain one kind.
- `blocking/` enforces a cordon where another plugin or driver serves the device.
- `retests/` runs a test on a cordoned device, and lifts the cordon if it passes.
- `conditions.py` builds the conditions of all those kinds.
- `pins/` places the pods that ask for particular devices.
- `leader.py` elects the replica that writes, `metrics.py` describes the fleet, and `garbage_collector.py` tunes
  Python's garbage collector.
"""
