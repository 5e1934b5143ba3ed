"""What a device is, independent of the source that found it. Nothing in this package does I/O.

device.py       a device on the host, with the files that a container needs
survey.py       the result of a scan of the host
identity.py     when two rows are the same physical device
ids.py          device IDs and the IDs that the kubelet sees
fingerprint.py  whether a node's hardware has changed, and how
overview.py     `ignore`, and the counts in an inventory
cordons.py      which devices a cordon covers
absence.py      when a cordoned device that has vanished counts as gone
logged_errors.py  the errors that the kernel has logged for devices
use.py          a reading of the processes on the devices, and of their work
processes.py    a process of the host, with its pod and container
container_files.py  the files that a container should have, and whether it has them
dra.py          the names that devledger's DRA driver uses
selector.py     device selectors; selector_cel.py translates them to CEL, and globs.py matches their globs
"""
