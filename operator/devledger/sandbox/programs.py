"""Fetches the programs that a sandbox runs into the user's cache folder. Nothing is installed on the host.

Kubernetes, etcd and runc come from conda-forge. containerd and busybox come from the host if it has suitable ones, and
otherwise from Debian's packages.
"""

import asyncio
import fcntl
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from devledger.sandbox.errors import SandboxError

KUBERNETES_VERSION = "1.34.3"
Progress = Callable[[str], None]
"""Tells the user what is being done."""

_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def cache_folder() -> Path:
    chosen = os.environ.get("DEVLEDGER_CACHE_DIR")
    if chosen:
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devledger"


@contextmanager
def _lock_cache() -> Iterator[None]:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        lock = (cache_folder() / "lock").open("w")
    except OSError as error:
        raise SandboxError(
            f"cannot write to {cache_folder()}: {error.strerror}; set DEVLEDGER_CACHE_DIR to another folder"
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, what: str, progress: Progress, fill: Callable[[Path], None]) -> Path:
    """Returns the folder `name` in the cache. If that is missing or incomplete, `fill` downloads `what` into it."""
    folder = cache_folder() / name
    complete_marker = folder / ".complete"
    if complete_marker.exists():
        return folder
    with _lock_cache():
        if not complete_marker.exists():  # Another process may have filled it while this one waited for the lock.
            progress(f"Downloading {what} into {cache_folder()} (first run only)")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete_marker.touch()
    return folder


def from_conda_forge(specs: Sequence[str], prefix: Path) -> None:
    """Installs conda packages and their dependencies into `prefix`."""
    import rattler  # Only a download needs it, and devledger's image leaves it out.

    async def install() -> None:
        gateway = rattler.Gateway(cache_dir=cache_folder() / "conda-index")
        records = await rattler.solve(
            ["conda-forge"], list(specs), gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, cache_dir=cache_folder() / "conda-packages", show_progress=False)

    try:
        # This gets a thread of its own, since the caller's thread may already run an event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install()).result()
    except Exception as error:  # rattler's errors share no narrower base.
        cause = " ".join(str(error).split())[:300]
        raise SandboxError(
            f"could not get {', '.join(specs)} from conda-forge: {cause}; check the network and HTTPS_PROXY"
        ) from error


def _find_debian_mirror() -> str | None:
    """Returns the mirror from which this host gets its own release, or None if the host does not run Debian."""
    release = platform.freedesktop_os_release()
    if release["ID"] != "debian":
        return None
    codename = re.escape(release.get("VERSION_CODENAME", ""))
    index_urls = _read_output("apt-get", "update", "--print-uris")
    match = re.search(rf"^'(?P<mirror>\S+)/dists/{codename}/InRelease'", index_urls, re.MULTILINE)
    return match["mirror"] if match else None


def from_debian(package: str, folder: Path, remedy: str) -> None:
    """Unpacks a package into `folder`: Debian trixie's build, or on a derivative of Debian that system's own.

    apt gets package lists of its own in a temporary folder, so the host's are left as they are. `remedy` tells the user
    what to do if this fails.
    """
    if not shutil.which("apt-get"):
        raise SandboxError(remedy)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists/partial").mkdir(parents=True)
        settings = {
            "Dir::State::Lists": f"{scratch}/lists",
            "Dir::Cache": scratch,
            "Acquire::Languages": "none",
            "APT::Sandbox::User": "root",
        }
        wanted = package
        mirror = _find_debian_mirror()
        if mirror:
            Path(scratch, "sources.list").write_text(f"deb [signed-by={_DEBIAN_KEYRING}] {mirror} trixie main\n")
            settings |= {"Dir::Etc::SourceList": f"{scratch}/sources.list", "Dir::Etc::SourceParts": "-"}
            wanted += "/trixie"
        apt = ["apt-get", "-qq"]
        apt += [f"-o{key}={value}" for key, value in settings.items()]
        try:
            for command in (["update"], ["download", wanted]):
                subprocess.run([*apt, *command], cwd=scratch, check=True, capture_output=True, text=True)
            archive = next(Path(scratch).glob("*.deb"))
            subprocess.run(["dpkg", "-x", archive, folder], check=True, capture_output=True, text=True)
        except subprocess.CalledProcessError as error:
            _, _, cause = error.stderr.strip().rpartition("\n")
            raise SandboxError(f"could not get {package} from Debian ({cause}); {remedy}") from error


def _read_output(*command: str | Path) -> str:
    """Returns what a command prints, or nothing if it cannot run."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _supports_cdi(containerd: str | Path) -> bool:
    match = re.search(r" v?(?P<major>\d+)\.(?P<minor>\d+)\.", _read_output(containerd, "--version"))
    if match is None:
        return False
    return (int(match["major"]), int(match["minor"])) >= (1, 7)


def _is_statically_linked(program: str) -> bool:
    return shutil.which("ldd") is not None and "=>" not in _read_output("ldd", program)


def control_plane(progress: Progress) -> Path:
    """Returns the folder that holds etcd, the API server, the scheduler, the controller manager and kubectl."""
    specs = [f"kubernetes-server=={KUBERNETES_VERSION}", f"kubernetes-client=={KUBERNETES_VERSION}", "etcd>=3.4.16"]
    what = f"Kubernetes {KUBERNETES_VERSION} and etcd"
    name = f"control-plane-{KUBERNETES_VERSION}"
    return cached(name, what, progress, lambda folder: from_conda_forge(specs, folder)) / "bin"


def node(progress: Progress) -> Path:
    """Returns the prefix that holds the kubelet and runc in `bin`, and the CNI plugins in `lib/cni`."""
    specs = [f"kubernetes-node=={KUBERNETES_VERSION}", "runc", "cni-plugins"]
    what = "the kubelet, runc and the CNI plugins"
    return cached(f"node-{KUBERNETES_VERSION}", what, progress, lambda folder: from_conda_forge(specs, folder))


def containerd(progress: Progress) -> Path:
    """Returns the folder that holds containerd, its shim and ctr."""
    installed = shutil.which("containerd")
    if installed and shutil.which("ctr") and _supports_cdi(installed):
        return Path(installed).parent
    remedy = "put containerd 1.7 or later on PATH"
    folder = cached("containerd", "containerd", progress, lambda into: from_debian("containerd", into, remedy))
    if not _supports_cdi(folder / "usr/bin/containerd"):
        raise SandboxError(f"Debian's containerd does not run on this host; {remedy}")
    return folder / "usr/bin"


def busybox(progress: Progress) -> Path:
    """Returns a statically linked busybox, which is all that the sandbox's image holds."""
    installed = shutil.which("busybox")
    if installed and _is_statically_linked(installed):
        return Path(installed)
    remedy = "put a statically linked busybox on PATH"
    folder = cached("busybox", "busybox", progress, lambda into: from_debian("busybox-static", into, remedy))
    return folder / "usr/bin/busybox"
