"""Keeps a cordoned device from the pods of another device plugin or DRA driver, which the agent cannot steer.

- `pods.py` builds and parses the pods that do this beside a device plugin, and `image.py` finds their image.
- `handover.py` lets a test pod have the device, while everyone else stays off.
"""
