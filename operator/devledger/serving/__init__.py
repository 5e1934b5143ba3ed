"""Gives devices to containers, as a device plugin or through DRA.

    frontend.py              `Frontend`, the interface of a way of serving
    device_plugin.py         the frontend that runs a device plugin for each resource
    dra/                     the frontend that runs a DRA driver
    allocator.py             `Allocator`, which answers the kubelet's questions for both frontends

The allocator waits for what it needs to know, and leaves the decisions to these modules:

    preferred_allocation.py  which devices a container should get
    grants.py                which files and variables come with them
    prestart_check.py        whether a container of the device plugin may start
    prepare_check.py         whether a claim may be prepared
"""
