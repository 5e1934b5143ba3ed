"""The `usb` source.

`bus` reads the USB devices and their nodes from sysfs, `identity` gives each an ID that survives replugging, and
`source` matches them against a group.
"""
