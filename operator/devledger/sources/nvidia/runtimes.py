"""Tells from a Node's `containerRuntimeVersion` whether its runtime acts on the CDI names that a plugin returns.

A runtime that does not will start the container all the same, without the device and without an error.
"""

import re

# Distributions append a suffix of their own, as in containerd://1.7.23-k3s2.
_VERSION = re.compile(r"(?P<name>[a-z-]+)://v?(?P<major>[0-9]{1,6})\.(?P<minor>[0-9]{1,6})")
# containerd 1.7 needs the setting `enable_cdi`. Docker is missing here because the Node shows the version of Docker,
# while it is cri-dockerd that may drop the names.
_FIRST_RELEASE_WITH_CDI = {"containerd": (2, 0), "cri-o": (1, 24)}


def has_cdi_by_default(runtime_version: str) -> bool:
    """Returns False also for a runtime or a version that is unknown."""
    version = _VERSION.match(runtime_version)
    if version is None or version["name"] not in _FIRST_RELEASE_WITH_CDI:
        return False
    return (int(version["major"]), int(version["minor"])) >= _FIRST_RELEASE_WITH_CDI[version["name"]]
