"""devledger's requests for a removed device and nothing else, as two halves like those of floor.py.

`agent NODE DIRECTORY` patches the inventory when a file goes. `operator URL` watches inventories, and for each new
change posts the webhook and the Event side by side, then writes the cursor and the handler's count.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import aiohttp
import orjson
from asyncinotify import Inotify, Mask

from benchmarks import bare, floor
from benchmarks.bare import Bare, Json

HANDLERS = "/apis/devledger.io/v1alpha1/namespaces/devledger-system/devicehandlers"
HANDLER = "tell"
_EVENTS = "/api/v1/namespaces/default/events"
_CHANGES_KEPT = 20


async def _agent(client: Bare, node: str, directory: str) -> None:
    own = f"metadata.name={node}"
    status = (await client.send("GET", bare.INVENTORIES, fieldSelector=own))["items"][0]["status"]
    status = {field: status[field] for field in ("fingerprint", "summary", "resources", "groups", "devices", "changes")}
    rows = {row["id"]: row for row in status["devices"]}
    with Inotify() as inotify:
        inotify.add_watch(directory, Mask.DELETE)
        async with client.watching(bare.INVENTORIES, lambda *_: None, fieldSelector=own):
            print(floor.READY, flush=True)
            async for event in inotify:
                row, now = rows[str(event.name)], time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
                row |= {"health": "Unhealthy", "reason": "DeviceRemoved", "missingSince": now}
                row["message"] = "it is no longer present"
                last = status["changes"][-1]
                change = {"sequence": last["sequence"] + 1, "time": now, "type": "DeviceRemoved", "device": row["id"]}
                change["message"] = f"{row['id']} is gone"
                status["changes"] = [*status["changes"], last | change][-_CHANGES_KEPT:]
                await client.send("PATCH", f"{bare.INVENTORIES}/{node}/status", {"status": status})


async def _operator(client: Bare, url: str) -> None:
    told: set[int] = set()

    async def post(change: Json) -> None:
        body = {"specversion": "1.0", "id": str(change["sequence"]), "type": change["type"], "data": change}
        async with session.post(url, data=orjson.dumps(body)) as reply:
            await reply.read()

    async def tell(metadata: Json, change: Json) -> None:
        name, sequence = metadata["name"], change["sequence"]
        about = {"apiVersion": "devledger.io/v1alpha1", "kind": "DeviceInventory", "name": name, "uid": metadata["uid"]}
        event = {"metadata": {"name": f"{name}-{sequence}"}, "involvedObject": about, "type": "Warning"}
        event |= {"reason": change["type"], "message": change["message"]}
        await asyncio.gather(post(change), client.send("POST", _EVENTS, event))
        await client.send("PATCH", f"{bare.INVENTORIES}/{name}/status", {"status": {"handledSequence": sequence}})
        await client.send("PATCH", f"{HANDLERS}/{HANDLER}/status", {"status": {"delivered": len(told)}})

    def inventory_changed(_: str, inventory: Json) -> None:
        status = inventory["status"]
        for change in status["changes"]:
            if change["sequence"] > status["handledSequence"] and change["sequence"] not in told:
                told.add(change["sequence"])
                tasks.create_task(tell(inventory["metadata"], change))

    async with (
        aiohttp.ClientSession() as session,
        asyncio.TaskGroup() as tasks,
        client.watching(bare.INVENTORIES, inventory_changed),
    ):
        print(floor.READY, flush=True)
        await asyncio.Future()


async def _run(server: str, authority: str, half: str, *arguments: str) -> None:
    async with bare.connect(server, Path(authority), os.environ["TOKEN"]) as client:
        await (_agent(client, *arguments) if half == "agent" else _operator(client, *arguments))


if __name__ == "__main__":
    asyncio.run(_run(*sys.argv[1:]))
