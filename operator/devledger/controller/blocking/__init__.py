"""Keeps a cordoned device from the pods of another device plugin or DRA driver, which the agent cannot steer.

`enforcer.py` does this for one node, and gives the cordons' loop a `verdict.py` on each cordon.

- Beside a device plugin, a sleeping pod holds the device. `blocker_plan.py` decides, and `blockers.py` writes.
  `pods.py` builds and parses those pods, and `image.py` finds their image.
- Beside a DRA driver, a DeviceTaintRule taints it. `rule_plan.py` decides, and `rules.py` writes.
- `handover.py` lets a test pod have the device, while everyone else stays off.
- `owner.py` makes the pods and rules go with an uninstall.
"""
