"""The controller of the DeviceHandlers in devledger's namespace.

registry.py  turns each handler's actions into reactions, which `reactions/handlers/` implements
plan.py      decides what a handler's status should be
suspects.py  finds the devices for which `DeviceSuspect` is raised
apply.py     watches the handlers, checks and tests them, and writes their status
"""
