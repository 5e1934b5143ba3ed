"""Reports on each DeviceCordon, and drains its device if the cordon asks for that.

The node's agent enforces a cordon, by withholding the device from new pods. Where another plugin or driver serves the
device, `controller/blocking/` does that. This package does the rest.

- `store.py` caches the cordons by node.
- `plan.py` computes a cordon's holders, their Events and its status.
- `apply.py` posts the Events, evicts the holders and writes the status.
- `follow.py` and `follow_plan.py` let a cordon follow its device to another node.
- `log.py` and `log_plan.py` write cordons, tests and liftings into the nodes' histories.
"""
