"""Cordons that are in force on generated nodes, each through a blocker pod."""

from collections.abc import Sequence

from benchmarks import bare, objects
from benchmarks.generated import GeneratedNodes
from benchmarks.sightings import until
from benchmarks.stage import Stage
from devledger.api import names
from devledger.cluster.kinds import CORDONS, PODS
from devledger.controller.blocking.image import BlockerImage
from devledger.controller.blocking.pods import build_blocker
from devledger.sandbox.image import IMAGE


async def add_cordons(stage: Stage, nodes: GeneratedNodes, node_names: Sequence[str]) -> None:
    """Gives each of these nodes one more GPU, with a cordon and a blocker. The operator must be stopped.

    No scheduler or kubelet runs here, so this writes what they and the agent would leave behind.
    """
    priority_class = await stage.admin.send("GET", f"/apis/scheduling.k8s.io/v1/priorityclasses/{names.BLOCKER_CLASS}")
    owner = {key: priority_class[key] for key in ("apiVersion", "kind")}
    owner |= {key: priority_class["metadata"][key] for key in ("name", "uid")}

    async def add_cordon(node: str) -> None:
        rows = [objects.gpu_row(node, index) for index in range(objects.GPUS_A_NODE + 1)]
        rows[-1]["cordoned"] = True
        gpu = rows[-1]["id"]
        cordon = {"metadata": {"name": node}, "spec": {"node": node, "device": gpu, "reason": "RMA"}}
        await stage.admin.send("POST", CORDONS.path(), cordon | {"apiVersion": names.API_VERSION, "kind": CORDONS.kind})

        blocker = build_blocker(node, objects.GPU, BlockerImage(IMAGE), owner)
        blocker["spec"]["nodeName"] = node
        created = await stage.admin.send("POST", PODS.path(names.DEFAULT_NAMESPACE), blocker)
        uid = created["metadata"]["uid"]
        report = {
            "resource": objects.GPU,
            "cordoned": [{"kubeletID": gpu, "device": gpu, "holderUID": uid}],
            "blockers": [{"podUID": uid, "device": gpu, "offered": True}],
        }
        resources = [{"name": objects.GPU, "servedBy": "Other", "capacity": len(rows), "allocated": len(rows) - 1}]
        await nodes.report(node, {"devices": rows, "resources": resources, "blocking": [report]})

    await bare.for_each(node_names, add_cordon)


async def wait_until_in_force(stage: Stage) -> None:
    def are_all_cordoned() -> bool:
        cordons = stage.sandbox.api.items("devicecordons")
        return all(cordon.get("status", {}).get("phase") == "Cordoned" for cordon in cordons)

    await until("every cordon to be in force", are_all_cordoned)
