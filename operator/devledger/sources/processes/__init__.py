"""Reads the host's processes from its /proc. It lists no devices, so it is not in the table of sources.

table       Tells for a PID which process has it, and lists all processes.
cgroups     Finds the pod and the container in the path of a cgroup.
containers  Looks for device nodes inside a running container.
"""
