"""devledger's API calls for a new binding and nothing else: `floor SERVER CA (agent NODE DIRECTORY | operator)`.

The agent's half patches the inventory when the kubelet's checkpoint names a new pod. The operator's half watches
inventories, reads each new assignment's pod and creates its binding. Each runs until it is killed.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import orjson
from asyncinotify import Inotify, Mask

from benchmarks import bare
from benchmarks.bare import Bare, Json

READY = "watching"
_CHECKPOINT = "kubelet_internal_checkpoint"
_WRITERS = 32  # As many as the operator has.
_HELD_FIELDS = ("id", "model", "serial", "health", "paths", "numaNode")


def assignment(pod: Json, row: Json) -> Json:
    metadata = pod["metadata"]
    return {
        "namespace": metadata["namespace"],
        "pod": metadata["name"],
        "podUID": metadata["uid"],
        "container": "main",
        "resource": row["resource"],
        "devices": [{field: row[field] for field in _HELD_FIELDS if field in row} | {"kubeletID": row["id"]}],
        "startedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }


def _build_full_assignment(pod: Json, row: Json) -> Json:
    """Has every field that the agent writes, since most of the API server's time for a patch goes by its size."""
    metadata = pod["metadata"]
    full = assignment(pod, row) | {"labels": metadata["labels"], "podCreatedAt": metadata["creationTimestamp"]}
    full["devices"][0]["hardwareID"] = row["hardwareID"]
    return full


def binding(node: str, assigned: Json, pod: Json) -> Json:
    name, uid, device = assigned["pod"], assigned["podUID"], assigned["devices"][0]
    if "claim" in assigned:
        device = device | {"claim": assigned["claim"]}
    return {
        "apiVersion": "devledger.io/v1alpha1",
        "kind": "DeviceBinding",
        "metadata": {
            "name": name,
            "labels": {f"device.devledger.io/{device['id']}": "", "app": pod["metadata"]["labels"]["app"]},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}],
        },
        "spec": {"podName": name, "podUID": uid, "nodeName": node},
        "status": {
            "phase": "Bound",
            "resources": assigned["resource"],
            "deviceIDs": device["id"],
            "paths": ",".join(device.get("paths", ())) or None,
            "boundAt": assigned["startedAt"],
            "devices": [device | {"resource": assigned["resource"], "containers": [assigned["container"]]}],
        },
    }


async def _agent(client: Bare, node: str, directory: Path) -> None:
    path, own = f"{bare.INVENTORIES}/{node}", f"metadata.name={node}"
    status = (await client.send("GET", bare.INVENTORIES, fieldSelector=own))["items"][0]["status"]
    rows = {row["id"]: row for row in status["devices"]}
    listed = [each for each in status["assignments"] if "endedAt" not in each]
    await client.send("PATCH", f"{path}/status", {"status": {"assignments": listed}})
    pods: dict[str, Json] = {}
    allocated: dict[str, str] = {}
    news = asyncio.Event()

    def pod_changed(change: str, pod: Json) -> None:
        if change == "ADDED":
            pods[pod["metadata"]["uid"]] = pod
            news.set()

    async def read_checkpoints(inotify: Inotify) -> None:
        async for event in inotify:
            if str(event.name) == _CHECKPOINT:
                for entry in orjson.loads((directory / _CHECKPOINT).read_bytes())["Data"]["PodDeviceEntries"] or ():
                    allocated[entry["PodUID"]] = next(iter(entry["DeviceIDs"].values()))[0]
                news.set()

    with Inotify() as inotify:
        inotify.add_watch(directory, Mask.MOVED_TO)
        async with (
            client.watching(bare.ALL_PODS, pod_changed, fieldSelector=f"spec.nodeName={node}"),
            client.watching(bare.INVENTORIES, lambda *_: None, fieldSelector=own),
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(read_checkpoints(inotify))
            print(READY, flush=True)
            while await news.wait():
                news.clear()
                for uid in pods.keys() & allocated.keys():
                    listed.append(new := _build_full_assignment(pods.pop(uid), rows[allocated[uid]]))
                    await client.send("PATCH", f"{path}/status", {"status": {"assignments": listed}})
                    # By the next pod this one has ended, and the agent too lists it until the history has it.
                    new["endedAt"] = new["startedAt"]
                    new.update(outcome="Deleted", endedBy="User")


async def _operator(client: Bare) -> None:
    listed = await client.send("GET", bare.ALL_BINDINGS)
    bound = {each["spec"]["podUID"] for each in listed["items"]}
    slots = asyncio.Semaphore(_WRITERS)

    async def bind(node: str, assigned: Json) -> None:
        async with slots:
            pod = await client.send("GET", f"{bare.PODS}/{assigned['pod']}")
            await client.send("POST", bare.BINDINGS, binding(node, assigned, pod))

    def inventory_changed(_: str, inventory: Json) -> None:
        for assigned in inventory.get("status", {}).get("assignments", ()):
            if assigned["podUID"] not in bound:
                bound.add(assigned["podUID"])
                tasks.create_task(bind(inventory["metadata"]["name"], assigned))

    async with (
        asyncio.TaskGroup() as tasks,
        client.watching(bare.INVENTORIES, inventory_changed),
        client.watching(bare.ALL_BINDINGS, lambda *_: None),
    ):
        print(READY, flush=True)
        await asyncio.Future()


async def _run(server: str, authority: str, half: str, *arguments: str) -> None:
    async with bare.connect(server, Path(authority), os.environ["TOKEN"]) as client:
        await (_agent(client, arguments[0], Path(arguments[1])) if half == "agent" else _operator(client))


if __name__ == "__main__":
    asyncio.run(_run(*sys.argv[1:]))
