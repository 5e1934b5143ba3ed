"""The `drm` source, for GPUs with a render node and for accelerators.

`cards` finds them in sysfs, `kfd` finds the partitions of AMD's GPUs, and `source` matches both against a group.
`gaudi` adds the further nodes of Intel's Gaudi cards.
"""
