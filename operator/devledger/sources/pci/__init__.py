"""The `pci` source, for PCI functions including those of SR-IOV.

`bus` reads the functions from sysfs, `source` matches them against a group, and `vfio` handles those on a VFIO driver.
"""
