"""Finds the devices of a host in its /dev, its sysfs and its drivers. This package knows nothing of Kubernetes.

A *source* implements one kind of group in a spec. A *scan* asks the sources for the devices of every resource, and its
result is a *survey*. A *reading* is what a source lists without any configuration, such as the GPUs that NVML reports.

The sources:
    source          The interface that a source implements. `builtin` lists the implementations.
    paths/, usb/, nvidia/, pci/, drm/, udev/    One source each.
    rows, selection, numa                       Helpers that several sources share.

The steps of a scan:
    naming          Gives each matched device its ID.
    resources       Collects the devices of one resource, and `conflicts` settles clashes among them.
    overlaps        Finds physical devices that are reached twice.
    islands         Derives a topology from where the devices are.
    surveyor        Runs these steps for every resource. `hotplug` is its fast path for new files.

Keeping the survey current:
    host            Reads the host's files. `memo` records those reads, so that a scan repeats only what has changed.
    deadline        Gives up on a read that hangs in a driver.
    watcher         Decides when to scan, with inotify events from `directories` and readings from `readers`.

Entry points for other packages:
    kernel_log/     For the agent, which reads the errors of devices there.
    processes/      For the agent, which looks at the host's processes there.
    use/            For the agent, which reads there who uses each device, and how much.
    watcher         For the agent, with `files` for other plugins' devices and `control` for allocations.
    preview         For `devledger discover`.
"""
