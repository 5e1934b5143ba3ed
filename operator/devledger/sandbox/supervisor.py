"""The parent of every process of a sandbox: `supervisor LOCK SOCKET [CGROUP_PARENT ...]`, run in its folder.

It starts what it is told to, keeps the logs, and starts again what ends. It ends on SIGTERM, on `quit`, and when its
standard input closes, unless it was told to `detach`. It has one thread, so it may switch namespaces around a call.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from devledger.api.model import Json
from devledger.sandbox import cgroups, kernel
from devledger.sandbox.control import CLUSTER_NAMESPACES, Launch, Status, entering, log_path
from devledger.sandbox.relay import start_relay

_RESTART_DELAY = 0.5
_LONGEST_RESTART_DELAY = 10
_GRACE = 15


@dataclass
class Child:
    name: str
    launch: Launch
    flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    wanted: bool = True
    crashes: int = 0
    delay: float = _RESTART_DELAY
    started_at: float = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def status(self) -> Json:
        pid = self.process.pid if self.process else None
        return Status(pid=pid, crashes=self.crashes, altered=bool(self.flags or self.env)).to_json()


class Supervisor:
    def __init__(self, groups: list[Path]) -> None:
        self._groups = groups
        self._children: dict[str, Child] = {}
        self._relays: list[asyncio.Server] = []
        self._done = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def _pid(self, name: str | None) -> int | None:
        if name is None:
            return None
        if (process := self._children[name].process) is None:
            raise ProcessLookupError(f"{name} has ended; see {log_path(Path.cwd(), name)}")
        return process.pid

    def _prepare_child(self) -> None:
        cgroups.join(self._groups)
        kernel.die_with_parent()

    def _start(self, child: Child) -> None:
        if child.process or not child.wanted:
            return
        launch, cwd = child.launch, Path(child.launch.cwd).absolute()
        host = self._pid(launch.within)
        prefix = entering(host, cwd, network=not launch.host_network) if host else []
        with log_path(Path(), child.name).open("ab") as log, kernel.inside(host, "pid_for_children"):
            child.process = subprocess.Popen(
                [*prefix, *launch.command, *child.flags],
                cwd=cwd,
                env=os.environ | launch.env | child.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=self._prepare_child,
            )
        child.started_at = self._loop.time()
        child.ended = asyncio.Event()

    def _reap(self) -> None:
        for child in self._children.values():
            if child.process is None or (code := child.process.poll()) is None:
                continue
            child.process = None
            child.ended.set()
            if child.wanted:
                print(f"{child.name} ended with {code}", flush=True)
                child.crashes += 1
                failed_at_once = code != -signal.SIGKILL and self._loop.time() - child.started_at < 10
                child.delay = min(child.delay * 2, _LONGEST_RESTART_DELAY) if failed_at_once else _RESTART_DELAY
                if child.launch.restart:
                    self._loop.call_later(child.delay, self._start, child)

    async def _stop(self, child: Child, number: int) -> int | None:
        child.wanted = False
        if (process := child.process) is None:
            return None
        ended = child.ended
        os.kill(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)
        try:
            await asyncio.wait_for(ended.wait(), _GRACE)
        except TimeoutError:
            process.kill()
            await ended.wait()
        return process.returncode

    async def _obey_about(self, child: Child, request: Json) -> Json:
        match request["verb"]:
            case "start":
                child.flags, child.env = request.get("flags", child.flags), request.get("env", child.env)
                child.wanted = True
                self._start(child)
            case "stop":
                return {"code": await self._stop(child, request["signal"])}
            case "signal" if child.process:
                os.kill(child.process.pid, request["signal"])
                if request["signal"] == signal.SIGKILL:
                    await child.ended.wait()
            case "forget":
                await self._stop(child, signal.SIGKILL)
                del self._children[child.name]
        return {}

    async def _obey(self, request: Json) -> Json:
        match request["verb"]:
            case "status":
                return {"pid": os.getpid(), "children": {name: c.status() for name, c in self._children.items()}}
            case "add":
                if old := self._children.get(request["name"]):
                    await self._stop(old, signal.SIGKILL)
                child = Child(request["name"], Launch.model_validate(request["launch"]))
                self._start(child)
                self._children[child.name] = child
            case "relay":
                cluster = self._pid(CLUSTER_NAMESPACES) if self._groups else None
                listen_in, targets_in = (None, cluster) if request["inward"] else (cluster, None)
                targets = [(host, port) for host, port in request["targets"]]
                self._relays.append(await start_relay(tuple(request["listen"]), listen_in, targets, targets_in))
            case "delegate":
                cgroups.delegate(self._groups)
            case "detach":
                self._loop.remove_reader(sys.stdin)
            case "quit":
                self._done.set()
            case _ if request["name"] in self._children:
                return await self._obey_about(self._children[request["name"]], request)
            case _:
                return {"error": f"the sandbox has no process {request['name']}, only {', '.join(self._children)}"}
        return {}

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            request = orjson.loads(await reader.readline())
            try:
                answer = await self._obey(request)
            except (OSError, subprocess.SubprocessError) as error:
                answer = {"error": f"could not {request['verb']} {request.get('name', '')}: {error}"}
            writer.write(orjson.dumps(answer) + b"\n")

    async def run(self, listener: socket.socket) -> None:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._done.set)
        self._loop.add_reader(sys.stdin, self._done.set)
        server = await asyncio.start_unix_server(self._serve, sock=listener, limit=1 << 24)
        await self._done.wait()
        self._loop.remove_reader(sys.stdin)
        server.close()
        await asyncio.gather(*(self._stop(child, signal.SIGKILL) for child in self._children.values()))


async def _supervise(listener: socket.socket, groups: list[Path]) -> None:
    await Supervisor(groups).run(listener)


def main() -> None:
    lock, listener = int(sys.argv[1]), int(sys.argv[2])
    groups = [Path(parent, f"devledger-sandbox-{os.getpid()}") for parent in sys.argv[3:]]
    janitor = [sys.executable, "-m", "devledger.sandbox.janitor", str(os.getpid()), *map(str, groups)]
    # Nobody closes the pipe's writing end, so the janitor reads on until this process is gone.
    reading, _ = os.pipe()
    subprocess.Popen(janitor, stdin=reading, pass_fds=[lock], process_group=0)
    cgroups.create(groups)
    asyncio.run(_supervise(socket.socket(fileno=listener), groups))
    cgroups.remove(groups)


if __name__ == "__main__":
    main()
