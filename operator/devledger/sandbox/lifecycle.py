"""Starts a sandbox, finds a running one, and ends one.

    with running(folder, Options(nodes=1)) as sandbox:
        sandbox.api.items("nodes")

A sandbox ends with the process that started it, however that ends, unless it is detached.
"""

import contextlib
import fcntl
import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from devledger.sandbox import cgroups, control, control_plane, host, image, installation, kubelets, programs
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import Node, search_path
from devledger.sandbox.options import Kind, Options, State, state_file
from devledger.sandbox.programs import Progress
from devledger.sandbox.waiting import wait_for

_LOCK = "sandbox.lock"
_KEPT = (_LOCK, "logs")


def default_folder() -> Path:
    return programs.cache_folder() / "sandbox"


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _empty(folder: Path, keep: tuple[str, ...]) -> None:
    for entry in folder.iterdir():
        if entry.name not in keep:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[IO[str]]:
    """Locks and empties the folder. The lock's file marks a folder as a sandbox's, so no other is ever emptied."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _LOCK).exists() and any(folder.iterdir()):
            raise SandboxError(f"{folder} holds files that are no sandbox's; name an empty or new folder with --dir")
        folder.chmod(0o700)
        lock = (folder / _LOCK).open("w")
    except OSError as error:
        raise SandboxError(f"cannot use {folder}: {error.strerror}; name another folder with --dir") from error
    with lock:
        if not _try_lock(lock):
            raise SandboxError(
                f"a sandbox already runs in {folder}; end it with `devledger sandbox down`, or use another --dir"
            )
        _empty(folder, keep=(_LOCK,))
        (folder / "logs").mkdir()
        yield lock


def _choose_kind(folder: Path, options: Options, progress: Progress) -> tuple[Kind, str, list[Path]]:
    """The kind of node, why, and the folders of the programs that it needs."""
    if options.kind == "simulated" or not options.nodes:
        return "simulated", "as asked", []
    obstacle = host.obstacle_to_real_nodes(folder, programs.cache_folder(), Path(sys.prefix))
    if obstacle is None:
        try:
            programs.busybox(progress)
            runtime = programs.containerd(progress)
            return "real", "this host allows them", [programs.node(progress) / "bin", runtime]
        except SandboxError as error:
            obstacle = str(error)
    if options.kind == "real":
        raise SandboxError(obstacle)
    return "simulated", obstacle, []


def _plan(folder: Path, options: Options, progress: Progress) -> State:
    control_programs = programs.control_plane(progress)
    kind, why, node_programs = _choose_kind(folder, options, progress)
    listeners = ["api-server", "webhook", "archive", "archive-api", "archive-service"]
    listeners += [f"{node}-agent" for node in options.node_names]
    listeners += [f"{name}{suffix}" for name in options.operator_names for suffix in ("", "-webhook")]
    state = State(
        folder=folder,
        options=options,
        kind=kind,
        why=why,
        programs=[control_programs, *node_programs],
        ports=host.free_ports(listeners),
        admin_token=secrets.token_hex(16),
    )
    state_file(folder).write_text(state.model_dump_json(indent=2))
    (folder / "bin").mkdir()
    (folder / "bin/kubectl").symlink_to(control_programs / "kubectl")
    for name in ("devledger", "kubectl-devledger"):
        if (script := Path(sys.executable).with_name(name)).exists():
            (folder / "bin" / name).symlink_to(script)
    control_plane.write_credentials(state)
    return state


def _start_supervisor(state: State, lock: IO[str]) -> subprocess.Popen[bytes]:
    # The cluster talks only to itself, and the caller's settings for another cluster must not leak into it.
    foreign = ("DEVLEDGER_", "KUBECONFIG", "KUBERNETES_", "CONTAINERD_", "ETCD_", "NOTIFY_SOCKET")
    env = {k: v for k, v in os.environ.items() if not k.startswith(foreign) and not k.lower().endswith("_proxy")}
    parents = cgroups.parents() if state.isolated else []
    with socket.socket(socket.AF_UNIX) as listener, control.log_path(state.folder, "supervisor").open("ab") as log:
        with control.socket_path(state.folder) as path:
            listener.bind(path)
        listener.listen(128)
        descriptors = [lock.fileno(), listener.fileno()]
        return subprocess.Popen(
            [sys.executable, "-m", "devledger.sandbox.supervisor", *map(str, [*descriptors, *parents])],
            cwd=state.folder,
            env=env | {"PATH": search_path(state), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
        )


def _is_schedulable(sandbox: Sandbox, node: Node) -> bool:
    found = sandbox.api.get("nodes", node.name)
    conditions = found["status"].get("conditions", []) if found else []
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return found is not None and ready and not found["spec"].get("taints")


def _prepare_nodes(sandbox: Sandbox, progress: Progress) -> None:
    state = sandbox.state
    archive = state.folder / "busybox.tar"
    if state.isolated:
        image.write_image(programs.busybox(progress), archive)
    for node in sandbox.nodes:
        kubelets.make_folders(state, node)
        if node.real:
            kubelets.start_runtime(state, node, programs.node(progress) / "lib/cni", archive)
        node.reset_cards()


def _bring_up(sandbox: Sandbox, progress: Progress) -> None:
    state, options, api = sandbox.state, sandbox.state.options, sandbox.api
    progress(f"Starting etcd and the API server of Kubernetes {programs.KUBERNETES_VERSION}")
    if state.isolated:
        control_plane.isolate(state)
    control_plane.start_api_server(state)
    _prepare_nodes(sandbox, progress)
    objects = installation.render(state, options.manifests_from) if options.manifests else []
    sandbox.api_server.wait_for("the API server", api.ready)
    if options.manifests:
        # Before the controller manager starts: its garbage collector looks for new kinds only every 30 seconds.
        progress("Applying devledger's CRDs and manifests")
        installation.apply_manifests(state, api, objects)
        installation.relay_services(state)
    if options.nodes:
        progress(f"Starting {options.nodes} {state.kind} node{'s' * (options.nodes > 1)}: {state.why}")
        control_plane.let_kubelets_read_at_once(api)
        control_plane.start_controllers(state)
        for node in sandbox.nodes:
            kubelets.start_kubelet(state, node)
        for node in sandbox.nodes:
            node.kubelet.wait_for(f"{node.name} to be ready", partial(_is_schedulable, sandbox, node))
        manager = sandbox.process("controller-manager")
        manager.wait_for("the default ServiceAccount", lambda: api.get("serviceaccounts", "default", "default"))
    if options.manifests and options.devledger:
        progress("Starting devledger's operator and agents")
        sandbox.start_devledger()
    if options.manifests and options.archive:
        progress("Starting the archive")
        sandbox.start_archive()


@contextlib.contextmanager
def running(
    folder: Path, options: Options, progress: Progress = lambda _: None, *, detach: bool = False
) -> Iterator[Sandbox]:
    """A new sandbox for the length of the block. With `detach`, it stays up if the block ends without an error."""
    if sys.platform != "linux":
        raise SandboxError("the sandbox runs only on Linux; use a virtual machine")
    if importlib.util.find_spec("rattler") is None:
        raise SandboxError(
            "the sandbox downloads Kubernetes with py-rattler, which devledger's image leaves out;"
            " run it on a host, after `pip install .` in a checkout"
        )
    folder = folder.resolve()
    with _claimed(folder) as lock:
        sandbox = Sandbox(_plan(folder, options, progress))
        supervisor = _start_supervisor(sandbox.state, lock)
    stays = False
    try:
        _bring_up(sandbox, progress)
        yield sandbox
        if detach:
            sandbox.detach()
            stays = True
    finally:
        assert supervisor.stdin is not None
        supervisor.stdin.close()
        if not stays:
            stop(folder)
            supervisor.wait()


def attach(folder: Path) -> Sandbox:
    """The sandbox that runs in `folder`."""
    folder = folder.resolve()
    control.call(folder, "status")
    return Sandbox(State.model_validate_json(state_file(folder).read_text()))


def stop(folder: Path) -> bool:
    """Ends the sandbox in `folder`, and keeps only its logs. Returns whether one was running."""
    try:
        lock = (folder / _LOCK).open()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise SandboxError(f"cannot read {folder}: {error.strerror}; run this as the user who started it") from error
    with lock:
        was_running = not _try_lock(lock)
        if was_running:
            # It may be on its way out already.
            with contextlib.suppress(SandboxError):
                control.call(folder, "quit")
            wait_for(f"the sandbox in {folder} to end", lambda: _try_lock(lock), 60)
        _empty(folder, keep=_KEPT)
    return was_running
