"""From a device file's removal to the webhook's arrival, against webhook_floor.py's two halves.

The floor neither finds devices nor tells the kubelet. The node is simulated, as in latency.py, and its kubelet is
paused meanwhile: unlike a real one it writes its Node at each change, which the floor's half would be spared.
"""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from benchmarks import bare, webhook_floor
from benchmarks.bare import Bare, Json
from benchmarks.figures import Figure, milliseconds, percentile
from benchmarks.sightings import Sightings, until
from benchmarks.stage import Size, staged
from devledger.api import names
from devledger.sandbox import installation
from devledger.sandbox.options import Options

_PLUGS = [f"plug{number}" for number in range(40)]  # Each goes only once, since a device that flaps is damped.
_FIRST_MINOR = 300
_GAP_SECONDS = 0.6  # The agent gathers what follows a write more closely than that.


@asynccontextmanager
async def receiving() -> AsyncIterator[tuple[str, Sightings]]:
    """A receiver's URL, and when it has heard of each device and kind of change at each path."""
    heard = Sightings()

    async def take(request: web.BaseRequest) -> web.Response:
        event, moment = await request.json(), time.monotonic()
        heard.note(event["data"]["device"] + request.path.rstrip("/"), event["type"].rpartition(".")[2], moment)
        return web.Response()

    async with RawTestServer(take) as server:
        yield f"http://127.0.0.1:{server.port}", heard


async def add_handler(admin: Bare, name: str, spec: Json) -> None:
    handler = {"apiVersion": names.API_VERSION, "kind": "DeviceHandler", "metadata": {"name": name}, "spec": spec}
    await admin.send("POST", webhook_floor.HANDLERS, handler)


async def measure(size: Size) -> list[Figure]:
    async with staged(Options(nodes=1, kind="simulated")) as stage, receiving() as (url, heard):
        sandbox, node = stage.sandbox, stage.sandbox.nodes[0]

        async def plug_in() -> None:
            heard.at.clear()
            for minor, plug in enumerate(_PLUGS, _FIRST_MINOR):
                node.add_device(f"/dev/{plug}", minor)
            await heard.of_all(_PLUGS, "DeviceAdded")
            await asyncio.sleep(2 * _GAP_SECONDS)

        async def unplug() -> list[float]:
            delays = []
            for plug in _PLUGS:
                file, removed = node.path(f"/dev/{plug}"), time.monotonic()
                file.unlink()
                delays.append(await heard.of(plug, "DeviceRemoved") - removed)
                await asyncio.sleep(_GAP_SECONDS)
            return delays

        await add_handler(stage.admin, webhook_floor.HANDLER, {"webhook": {"url": url}})
        served = {"name": "example.com/plug", "groups": [{"paths": [{"path": "/dev/plug*"}], "id": "{name}"}]}
        profile = {"apiVersion": names.API_VERSION, "kind": "DeviceProfile", "metadata": {"name": "plugs"}}
        await stage.admin.send("POST", bare.PROFILES, profile | {"spec": {"resources": [served]}})
        installation.start_agent(sandbox.state, sandbox.api, node)
        await stage.start_operator()
        await until("the first report", lambda: sandbox.api.items("deviceinventories")[0]["status"].get("fingerprint"))
        await plug_in()
        node.kubelet.send(signal.SIGSTOP)
        ours = await unplug()
        node.kubelet.send(signal.SIGCONT)
        await plug_in()
        await asyncio.gather(asyncio.to_thread(node.agent.stop), stage.stop_operator())
        agent, operator = stage.token("devledger-agent", node.name), stage.token("devledger-operator")
        async with (
            stage.floor(agent, "agent", node.name, node.path("/dev"), program=webhook_floor.__name__),
            stage.floor(operator, "operator", url, program=webhook_floor.__name__),
        ):
            floor = await unplug()

    figures = []
    for what, share in (("Device's removal to webhook, median", 0.5), ("  p90", 0.9)):
        value, least = percentile(ours, share), percentile(floor, share)
        shown = f"{milliseconds(value)}, {value / least:.2f}x"
        figures.append(Figure(what, shown, milliseconds(least), "<= 1.5x", value <= 1.5 * least))
    return figures
