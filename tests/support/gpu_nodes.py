"""NVIDIA GPUs on a node of the sandbox, behind the stand-in for NVML."""

import shutil
from contextlib import contextmanager

from tests.support.nvml import Nvml

CDI_SPEC = "/run/cdi/nvidia.yaml"
QUICK = {"fingerprintPeriod": "1s"}


@contextmanager
def gpu_installer():
    """Gives `install(node, count=4)`, which returns the `Nvml`. The GPUs are removed again afterwards."""
    nodes = []

    def install(node, count=4):
        nodes.append(node)
        gpus = Nvml(node.path("/run").parent, count)
        minors = iter(range(200, 300))
        gpus.add_nodes(lambda path: node.add_device(f"/dev/{path.name}", next(minors)))
        if not node.real:  # A real node shares the host's sysfs.
            gpus.add_numa(per_node=2)
        return gpus

    yield install
    for node in nodes:
        node.agent.stop()
        shutil.rmtree(node.path("/run/nvidia"))
        node.path(CDI_SPEC).unlink(missing_ok=True)
        for file in (*node.path("/dev").glob("nvidia*"), node.path("/var/lib/devledger/state.json")):
            file.unlink()
        node.agent.start()


def gpu_rows(status):
    return {row.id: row for row in status.devices if row.source == "nvml"}
