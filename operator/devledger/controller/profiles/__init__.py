"""Maintains the status of each DeviceProfile, which tells how far it has been rolled out to its nodes.

`plan.py` computes the status from the inventories, and `apply.py` decides when to write it.
"""
