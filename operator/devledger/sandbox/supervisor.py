"""The parent of every process of a sandbox: `supervisor LOCK_FD SOCKET_FD [CGROUP_PARENT ...]`, run in its folder.

It starts the processes that it is asked to, keeps their logs, and restarts those that exit. It quits on SIGTERM, and
when its standard input closes. It has only one thread, so it can safely switch namespaces around a call.

A request (see `control.py`) has one of these verbs:

    status      report on all processes
    add         define a process and start it
    start, stop, signal, forget
                act on one process, by name
    relay       forward a TCP port into or out of the cluster's network namespace
    delegate    prepare the sandbox's cgroups for containers
    detach      keep running when standard input closes
    quit        kill all processes and exit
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
from devledger.sandbox.control import Launch, Status, log_path, nsenter_prefix
from devledger.sandbox.options import CLUSTER_NAMESPACES
from devledger.sandbox.relay import start_relay

_RESTART_SECONDS = 0.5
_LONGEST_RESTART_SECONDS = 10
_STOP_GRACE_SECONDS = 15
_QUICK_FAILURE_SECONDS = 10
_LONGEST_REQUEST_BYTES = 16 * 1024 * 1024


@dataclass
class Child:
    """A supervised process, which keeps this record across restarts."""

    name: str
    launch: Launch
    flags: list[str] = field(default_factory=list)
    """What the last `start` added to the launch's command. `env` is the same for its variables."""
    env: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    should_run: bool = True
    crashes: int = 0
    restart_delay: float = _RESTART_SECONDS
    started_at: float = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def status(self) -> Json:
        pid = self.process.pid if self.process else None
        return Status(pid=pid, crashes=self.crashes, altered=bool(self.flags or self.env)).to_json()


class Supervisor:
    def __init__(self, groups: list[Path]) -> None:
        self._cgroups = groups
        self._children: dict[str, Child] = {}
        self._relays: list[asyncio.Server] = []
        self._quit = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def _get_pid(self, name: str | None) -> int | None:
        if name is None:
            return None
        process = self._children[name].process
        if process is None:
            raise ProcessLookupError(f"{name} has ended; see {log_path(Path.cwd(), name)}")
        return process.pid

    def _prepare_child(self) -> None:
        """Runs in the child, between fork and exec."""
        cgroups.join(self._cgroups)
        kernel.die_with_parent()

    def _start(self, child: Child) -> None:
        if child.process or not child.should_run:
            return
        launch = child.launch
        cwd = Path(launch.cwd).absolute()
        holder_pid = self._get_pid(launch.within)
        prefix = nsenter_prefix(holder_pid, cwd, network=not launch.host_network) if holder_pid else []
        # nsenter would have to fork to enter a PID namespace, and signals would then reach it and not the child.
        with log_path(Path(), child.name).open("ab") as log, kernel.enter_namespace(holder_pid, "pid_for_children"):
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

    def _reap_children(self) -> None:
        for child in self._children.values():
            if child.process is None:
                continue
            exit_status = child.process.poll()
            if exit_status is None:
                continue
            child.process = None
            child.ended.set()
            if child.should_run:
                self._handle_crash(child, exit_status)

    def _handle_crash(self, child: Child, exit_status: int) -> None:
        """Schedules a restart. Only a child that keeps failing soon after its start has to wait longer each time."""
        print(f"{child.name} ended with {exit_status}", flush=True)
        child.crashes += 1
        was_killed = exit_status == -signal.SIGKILL
        uptime = self._loop.time() - child.started_at
        if not was_killed and uptime < _QUICK_FAILURE_SECONDS:
            child.restart_delay = min(child.restart_delay * 2, _LONGEST_RESTART_SECONDS)
        else:
            child.restart_delay = _RESTART_SECONDS
        if child.launch.restart:
            self._loop.call_later(child.restart_delay, self._start, child)

    async def _stop(self, child: Child, number: int) -> int | None:
        """Sends a signal, then SIGKILL if the grace period passes. Returns the exit status of a child that ran."""
        child.should_run = False
        process = child.process
        if process is None:
            return None
        ended = child.ended
        os.kill(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)  # A child that a test has paused could not act on the signal.
        try:
            await asyncio.wait_for(ended.wait(), _STOP_GRACE_SECONDS)
        except TimeoutError:
            process.kill()
            await ended.wait()
        return process.returncode

    async def _handle_child_request(self, child: Child, request: Json) -> Json:
        match request["verb"]:
            case "start":
                child.flags = request.get("flags", child.flags)
                child.env = request.get("env", child.env)
                child.should_run = True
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

    async def _add_child(self, name: str, launch: Json) -> None:
        previous = self._children.get(name)
        if previous:
            await self._stop(previous, signal.SIGKILL)
        child = Child(name, Launch.model_validate(launch))
        self._start(child)
        self._children[name] = child

    async def _add_relay(self, request: Json) -> None:
        """An `inward` relay listens on the host and connects inside the cluster. Any other does the opposite."""
        cluster_pid = self._get_pid(CLUSTER_NAMESPACES) if self._cgroups else None  # Only isolation needs cgroups.
        listen = tuple(request["listen"])
        targets = [(host, port) for host, port in request["targets"]]
        if request["inward"]:
            relay = await start_relay(listen, listen_in=None, targets=targets, targets_in=cluster_pid)
        else:
            relay = await start_relay(listen, listen_in=cluster_pid, targets=targets, targets_in=None)
        self._relays.append(relay)

    async def _handle_request(self, request: Json) -> Json:
        match request["verb"]:
            case "status":
                statuses = {name: child.status() for name, child in self._children.items()}
                return {"pid": os.getpid(), "children": statuses}
            case "add":
                await self._add_child(request["name"], request["launch"])
            case "relay":
                await self._add_relay(request)
            case "delegate":
                cgroups.delegate(self._cgroups)
            case "detach":
                self._loop.remove_reader(sys.stdin)
            case "quit":
                self._quit.set()
            case _ if request["name"] in self._children:
                return await self._handle_child_request(self._children[request["name"]], request)
            case _:
                return {"error": f"the sandbox has no process {request['name']}, only {', '.join(self._children)}"}
        return {}

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            request = orjson.loads(await reader.readline())
            try:
                answer = await self._handle_request(request)
            except (OSError, subprocess.SubprocessError) as error:
                answer = {"error": f"could not {request['verb']} {request.get('name', '')}: {error}"}
            writer.write(orjson.dumps(answer) + b"\n")

    async def run(self, listener: socket.socket) -> None:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap_children)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._quit.set)
        self._loop.add_reader(sys.stdin, self._quit.set)
        server = await asyncio.start_unix_server(self._serve_connection, sock=listener, limit=_LONGEST_REQUEST_BYTES)
        await self._quit.wait()
        self._loop.remove_reader(sys.stdin)
        server.close()
        stops = [self._stop(child, signal.SIGKILL) for child in self._children.values()]
        await asyncio.gather(*stops)


async def _supervise(listener: socket.socket, groups: list[Path]) -> None:
    """Makes the Supervisor inside the event loop, which its constructor needs."""
    await Supervisor(groups).run(listener)


def main() -> None:
    lock_fd = int(sys.argv[1])
    listener_fd = int(sys.argv[2])
    groups = [Path(parent, f"devledger-sandbox-{os.getpid()}") for parent in sys.argv[3:]]
    janitor = [sys.executable, "-m", "devledger.sandbox.janitor", str(os.getpid()), *map(str, groups)]
    # Nobody closes the pipe's writing end, so the janitor reads on until this process is gone.
    read_end, _ = os.pipe()
    subprocess.Popen(janitor, stdin=read_end, pass_fds=[lock_fd], process_group=0)
    cgroups.create(groups)
    asyncio.run(_supervise(socket.socket(fileno=listener_fd), groups))
    cgroups.remove(groups)


if __name__ == "__main__":
    main()
