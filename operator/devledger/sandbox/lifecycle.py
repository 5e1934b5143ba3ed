"""Starts a sandbox, attaches to a running one, and stops one.

    with running(folder, Options(nodes=1)) as sandbox:
        sandbox.api.items("nodes")

A sandbox ends with the process that started it, however that ends, unless it is detached. A lock file in its folder is
held for as long as any part of it runs, which is how another process can tell.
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
from typing import IO, NamedTuple

from devledger.sandbox import cgroups, control, control_plane, host, image, installation, kubelets, programs
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.nodes import Node, is_condition_true, search_path
from devledger.sandbox.options import NodeKind, Options, State, state_file
from devledger.sandbox.programs import Progress
from devledger.sandbox.waiting import wait_for

_LOCK = "sandbox.lock"
_KEPT_AFTER_STOP = (_LOCK, "logs")
_FOREIGN_VARIABLES = ("DEVLEDGER_", "KUBECONFIG", "KUBERNETES_", "CONTAINERD_", "ETCD_", "NOTIFY_SOCKET")
"""The prefixes of variables that the caller may have set for another cluster."""


class _NodeChoice(NamedTuple):
    kind: NodeKind
    reason: str
    program_folders: list[Path]


def default_folder() -> Path:
    return programs.cache_folder() / "sandbox"


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _empty_folder(folder: Path, keep: tuple[str, ...]) -> None:
    for entry in folder.iterdir():
        if entry.name in keep:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


@contextlib.contextmanager
def _claim_folder(folder: Path) -> Iterator[IO[str]]:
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
        _empty_folder(folder, keep=(_LOCK,))
        (folder / "logs").mkdir()
        yield lock


def _choose_nodes(folder: Path, options: Options, progress: Progress) -> _NodeChoice:
    """Chooses real nodes where they are wanted and possible, and downloads the programs for them."""
    if options.kind == "simulated" or not options.nodes:
        return _NodeChoice("simulated", "as asked", [])
    obstacle = host.find_obstacle_to_real_nodes(folder, programs.cache_folder(), Path(sys.prefix))
    if obstacle is None:
        try:
            programs.busybox(progress)
            runtime = programs.containerd(progress)
            return _NodeChoice("real", "this host allows them", [programs.node(progress) / "bin", runtime])
        except SandboxError as error:
            obstacle = str(error)
    if options.kind == "real":
        raise SandboxError(obstacle)
    return _NodeChoice("simulated", obstacle, [])


def _name_listeners(options: Options) -> list[str]:
    """Names everything that needs a port on the host's loopback. These are the keys of `State.ports`."""
    listeners = ["api-server", "webhook", "archive", "archive-api", "archive-service"]
    for node in options.node_names:
        listeners.append(f"{node}-agent")
    for operator in options.operator_names:
        listeners += [operator, f"{operator}-webhook"]
    return listeners


def _prepare_folder(folder: Path, options: Options, progress: Progress) -> State:
    """Decides the sandbox's state, and writes it into the folder with the credentials and links to the programs."""
    control_programs = programs.control_plane(progress)
    nodes = _choose_nodes(folder, options, progress)
    state = State(
        folder=folder,
        options=options,
        kind=nodes.kind,
        why=nodes.reason,
        programs=[control_programs, *nodes.program_folders],
        ports=host.find_free_ports(_name_listeners(options)),
        admin_token=secrets.token_hex(16),
    )
    state_file(folder).write_text(state.model_dump_json(indent=2))
    (folder / "bin").mkdir()
    (folder / "bin/kubectl").symlink_to(control_programs / "kubectl")
    for name in ("devledger", "kubectl-devledger"):
        script = Path(sys.executable).with_name(name)
        if script.exists():
            (folder / "bin" / name).symlink_to(script)
    control_plane.write_credentials(state)
    return state


def _build_supervisor_environment(state: State) -> dict[str, str]:
    """Copies the caller's environment, without its proxies and its settings for another cluster."""
    env = {}
    for name, value in os.environ.items():
        if not name.startswith(_FOREIGN_VARIABLES) and not name.lower().endswith("_proxy"):
            env[name] = value
    return env | {"PATH": search_path(state), "PYTHONUNBUFFERED": "1"}


def _start_supervisor(state: State, lock: IO[str]) -> subprocess.Popen[bytes]:
    """Starts the supervisor, and hands it the lock. Its socket listens already, so requests can be sent at once."""
    cgroup_parents = cgroups.parents() if state.isolated else []
    with socket.socket(socket.AF_UNIX) as listener, control.log_path(state.folder, "supervisor").open("ab") as log:
        with control.socket_path(state.folder) as path:
            listener.bind(path)
        listener.listen(128)
        descriptors = [lock.fileno(), listener.fileno()]
        arguments = [str(argument) for argument in (*descriptors, *cgroup_parents)]
        return subprocess.Popen(
            [sys.executable, "-m", "devledger.sandbox.supervisor", *arguments],
            cwd=state.folder,
            env=_build_supervisor_environment(state),
            stdin=subprocess.PIPE,  # The supervisor quits when this pipe closes.
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,
        )


def _is_schedulable(sandbox: Sandbox, node: Node) -> bool:
    stored_node = sandbox.api.get("nodes", node.name)
    if stored_node is None:
        return False
    return is_condition_true(stored_node["status"], "Ready") and not stored_node["spec"].get("taints")


def _prepare_nodes(sandbox: Sandbox, progress: Progress) -> None:
    state = sandbox.state
    image_file = state.folder / "busybox.tar"
    if state.isolated:
        image.write_image(programs.busybox(progress), image_file)
    for node in sandbox.nodes:
        kubelets.make_folders(state, node)
        if node.real:
            kubelets.start_runtime(state, node, programs.node(progress) / "lib/cni", image_file)
        node.reset_cards()


def _start_nodes(sandbox: Sandbox, progress: Progress) -> None:
    """Starts the controllers and the kubelets, and waits until a pod could run."""
    state = sandbox.state
    api = sandbox.api
    noun = "node" if state.options.nodes == 1 else "nodes"
    progress(f"Starting {state.options.nodes} {state.kind} {noun}: {state.why}")
    control_plane.let_kubelets_read_pods_and_claims(api)
    control_plane.start_controllers(state)
    for node in sandbox.nodes:
        kubelets.start_kubelet(state, node)
    for node in sandbox.nodes:
        node.kubelet.wait_for(f"{node.name} to be ready", partial(_is_schedulable, sandbox, node))
    manager = sandbox.process("controller-manager")
    manager.wait_for("the default ServiceAccount", lambda: api.get("serviceaccounts", "default", "default"))


def _bring_up(sandbox: Sandbox, progress: Progress) -> None:
    state = sandbox.state
    options = state.options
    api = sandbox.api
    progress(f"Starting etcd and the API server of Kubernetes {programs.KUBERNETES_VERSION}")
    if state.isolated:
        control_plane.isolate(state)
    control_plane.start_api_server(state)
    # These two steps need no API server, and so use the time that it takes to start.
    _prepare_nodes(sandbox, progress)
    objects = installation.render(state, options.manifests_from) if options.manifests else []
    sandbox.api_server.wait_for("the API server", api.ready)
    if options.manifests:
        # This comes before the controller manager, whose garbage collector looks for new kinds only every 30 seconds.
        progress("Applying devledger's CRDs and manifests")
        installation.apply_manifests(state, api, objects)
        installation.relay_services(state)
    if options.nodes:
        _start_nodes(sandbox, progress)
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
    """Runs a new sandbox during the block. With `detach`, it stays up if the block ends without an error."""
    if sys.platform != "linux":
        raise SandboxError("the sandbox runs only on Linux; use a virtual machine")
    if importlib.util.find_spec("rattler") is None:
        raise SandboxError(
            "the sandbox downloads Kubernetes with py-rattler, which devledger's image leaves out;"
            " run it on a host, after `pip install .` in a checkout"
        )
    folder = folder.resolve()
    with _claim_folder(folder) as lock:
        sandbox = Sandbox(_prepare_folder(folder, options, progress))
        supervisor = _start_supervisor(sandbox.state, lock)
    detached = False
    try:
        _bring_up(sandbox, progress)
        yield sandbox
        if detach:
            sandbox.detach()
            detached = True
    finally:
        assert supervisor.stdin is not None
        supervisor.stdin.close()
        if not detached:
            stop(folder)
            supervisor.wait()


def attach(folder: Path) -> Sandbox:
    """Returns the sandbox that runs in `folder`, or raises SandboxError if none does."""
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
            # The supervisor may be exiting already.
            with contextlib.suppress(SandboxError):
                control.call(folder, "quit")
            wait_for(f"the sandbox in {folder} to end", lambda: _try_lock(lock), 60)
        _empty_folder(folder, keep=_KEPT_AFTER_STOP)
    return was_running
