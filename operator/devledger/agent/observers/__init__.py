"""The agent's inputs. Each observer keeps one of them current, and wakes the node loop through the inbox.

node.py         combines all observers into one `Observations`
inbox.py        wakes the loop, and holds events and source states for it
host.py         the host's devices
allocations.py  the kubelet's checkpoint and PodResources API
kernel_log.py   the errors that the kernel logs for devices
containers.py   which of their devices' files the running containers have
device_use.py   the processes on the devices, and their work
pods.py         the node's pods that ask for devices
all_pods.py     a few facts about every pod of the node
aliases.py      the resources under which test pods get cordoned devices
jobs.py         why the Job controller deleted a pod
claims.py       ResourceClaims and ResourceSlices
inventory.py    the node's DeviceInventory
cordons.py      the node's DeviceCordons
"""
