"""Finds the pod and the container of a process in the text of /proc/PID/cgroup.

The text has a line for each hierarchy. The layout of a path depends on the runtime and its cgroup driver, and a reader
in a private cgroup namespace sees a prefix of `/..`. So the IDs are sought anywhere in a path.
"""

import re

from devledger.devices.processes import Cgroup

# Under systemd a pod's UID has underscores in place of its hyphens. A static pod's UID has neither.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
# CRI-O's monitor runs on the host, in a cgroup that is named after the container that it watches.
_CONTAINER_ID = re.compile(r"(?<!conmon-)(?<![0-9a-f])[0-9a-f]{64}")


def parse_cgroup(text: str) -> Cgroup:
    """The first pod in a path counts, because a container may create cgroups of any name below its own."""
    pod = _POD_UID.search(text)
    if pod is None:
        container = _CONTAINER_ID.search(text)
        return Cgroup(None, container[0] if container else None)

    # An ID before the pod's is that of the node, where the node is itself a container.
    rest_of_path = text[pod.end() :].partition("\n")[0]
    container = _CONTAINER_ID.search(rest_of_path)
    return Cgroup(pod[1].replace("_", "-"), container[0] if container else None)
