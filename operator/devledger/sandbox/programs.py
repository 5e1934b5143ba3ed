"""Fetches the programs that a sandbox runs into the user's cache folder. Nothing is installed on the host."""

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

_DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def cache_folder() -> Path:
    if chosen := os.environ.get("DEVLEDGER_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devledger"


@contextmanager
def _sole_writer() -> Iterator[None]:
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
    folder = cache_folder() / name
    complete = folder / ".complete"
    if not complete.exists():
        with _sole_writer():
            if not complete.exists():
                progress(f"Downloading {what} into {cache_folder()} (first run only)")
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                complete.touch()
    return folder


def from_conda_forge(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    async def install() -> None:
        gateway = rattler.Gateway(cache_dir=cache_folder() / "conda-index")
        records = await rattler.solve(
            ["conda-forge"], list(specs), gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, cache_dir=cache_folder() / "conda-packages", show_progress=False)

    try:
        # A thread of its own, since the caller's may already run an event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install()).result()
    except Exception as error:  # rattler's errors share no narrower base.
        cause = " ".join(str(error).split())[:300]
        raise SandboxError(
            f"could not get {', '.join(specs)} from conda-forge: {cause}; check the network and HTTPS_PROXY"
        ) from error


def _debian_mirror() -> str | None:
    """The mirror that this host gets its own release from, if that is one of Debian's."""
    release = platform.freedesktop_os_release()
    if release["ID"] != "debian":
        return None
    codename = re.escape(release.get("VERSION_CODENAME", ""))
    found = re.search(
        rf"^'(\S+)/dists/{codename}/InRelease'", _output("apt-get", "update", "--print-uris"), re.MULTILINE
    )
    return found[1] if found else None


def from_debian(package: str, folder: Path, remedy: str) -> None:
    """Unpacks trixie's build, or on a derivative that system's own. It uses package lists of its own, so that the
    host's apt is left as it is."""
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
        if mirror := _debian_mirror():
            Path(scratch, "sources.list").write_text(f"deb [signed-by={_DEBIAN_KEYRING}] {mirror} trixie main\n")
            settings |= {"Dir::Etc::SourceList": f"{scratch}/sources.list", "Dir::Etc::SourceParts": "-"}
            wanted += "/trixie"
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        try:
            for command in (["update"], ["download", wanted]):
                subprocess.run([*apt, *command], cwd=scratch, check=True, capture_output=True, text=True)
            archive = next(Path(scratch).glob("*.deb"))
            subprocess.run(["dpkg", "-x", archive, folder], check=True, capture_output=True, text=True)
        except subprocess.CalledProcessError as error:
            cause = error.stderr.strip().rpartition("\n")[2]
            raise SandboxError(f"could not get {package} from Debian ({cause}); {remedy}") from error


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _has_cdi(containerd: str | Path) -> bool:
    version = re.search(r" v?(\d+)\.(\d+)\.", _output(containerd, "--version"))
    return version is not None and (int(version[1]), int(version[2])) >= (1, 7)


def control_plane(progress: Progress) -> Path:
    """The folder that holds etcd, the API server, the scheduler, the controller manager and kubectl."""
    specs = [f"kubernetes-server=={KUBERNETES_VERSION}", f"kubernetes-client=={KUBERNETES_VERSION}", "etcd>=3.4.16"]
    what = f"Kubernetes {KUBERNETES_VERSION} and etcd"
    name = f"control-plane-{KUBERNETES_VERSION}"
    return cached(name, what, progress, lambda folder: from_conda_forge(specs, folder)) / "bin"


def node(progress: Progress) -> Path:
    """The prefix that holds the kubelet and runc in `bin`, and the CNI plugins in `lib/cni`."""
    specs = [f"kubernetes-node=={KUBERNETES_VERSION}", "runc", "cni-plugins"]
    what = "the kubelet, runc and the CNI plugins"
    return cached(f"node-{KUBERNETES_VERSION}", what, progress, lambda folder: from_conda_forge(specs, folder))


def containerd(progress: Progress) -> Path:
    """The folder that holds containerd, its shim and ctr."""
    if (found := shutil.which("containerd")) and shutil.which("ctr") and _has_cdi(found):
        return Path(found).parent
    remedy = "put containerd 1.7 or later on PATH"
    folder = cached("containerd", "containerd", progress, lambda into: from_debian("containerd", into, remedy))
    if not _has_cdi(folder / "usr/bin/containerd"):
        raise SandboxError(f"Debian's containerd does not run on this host; {remedy}")
    return folder / "usr/bin"


def busybox(progress: Progress) -> Path:
    """A statically linked busybox, which is all that the sandbox's image holds."""
    if (found := shutil.which("busybox")) and shutil.which("ldd") and "=>" not in _output("ldd", found):
        return Path(found)
    remedy = "put a statically linked busybox on PATH"
    folder = cached("busybox", "busybox", progress, lambda into: from_debian("busybox-static", into, remedy))
    return folder / "usr/bin/busybox"
