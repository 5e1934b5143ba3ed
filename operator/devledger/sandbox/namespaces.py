"""The first process of a PID namespace: `namespaces cluster ADDRESS` or `namespaces node`, run under unshare.

It sets its Linux namespaces up, creates the file `ready` in its working folder, and sleeps. Other processes then join
those namespaces. When it exits, the kernel kills all of them.

The cluster's namespaces give it a network with no route out, and cgroups of its own. Each node's namespaces lie inside
those, and give it its own /dev, /run, /var/lib and /var/log.
"""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

# A kubelet sets these for the whole host when it starts, so a node gets a plain file mounted over each.
SHIELDED_SYSCTLS = (
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
)
COVERED_FOLDERS = ("/dev", "/run", "/var/lib", "/var/log")
"""The host's folders that a node does not see, because it has its own."""
_STANDARD_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def _remount_cgroups() -> None:
    """Mounts the hierarchies again from inside the cgroup namespace, where they show nothing of the host's."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    _run("umount", "--recursive", "/sys/fs/cgroup")
    for source, target, kind, options, *_ in mounts:
        if target.startswith("/sys/fs/cgroup"):
            os.makedirs(target, exist_ok=True)
            writable = ",".join("rw" if option == "ro" else option for option in options.split(","))
            _run("mount", "-t", kind, "-o", writable, source, target)


def _set_up_network(address: str) -> None:
    """Gives the cluster its one address, and lets it forward between pods."""
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "link", "add", "br0", "type", "bridge")
    _run("ip", "address", "add", f"{address}/32", "dev", "br0")
    _run("ip", "link", "set", "br0", "up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _set_up_dev() -> None:
    """Mounts a /dev that has only the standard devices, so that cards can come and go without touching the host."""
    _run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev")
    for name, numbers in _STANDARD_DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"/dev/{name}", 0o666)
    Path("/dev/kmsg").touch()  # The kubelet and the agent must not read the host's kernel log.
    links = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
    for name, target in links.items():
        os.symlink(target, f"/dev/{name}")
    for name, kind, options in (("pts", "devpts", "newinstance,ptmxmode=666"), ("shm", "tmpfs", "mode=1777")):
        os.mkdir(f"/dev/{name}")
        _run("mount", "-t", kind, "-o", options, kind, f"/dev/{name}")


def _shield_sysctls() -> None:
    for name in SHIELDED_SYSCTLS:
        sysctl = Path("/proc/sys", name)
        shield = Path(f"sysctl-{name.replace('/', '-')}")
        shield.write_text(sysctl.read_text())
        _run("mount", "--bind", shield, sysctl)


def _set_up_node() -> None:
    _shield_sysctls()
    _run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    os.mkdir("/run/cdi")
    for folder in ("/var/lib", "/var/log"):
        _run("mount", "--bind", f"root{folder}", folder)
    _set_up_dev()
    # unshare has cut every tie to the host's mounts, so this shares only with the node's containers.
    _run("mount", "--make-rshared", "/")


def main() -> None:
    if os.getpid() != 1:
        sys.exit("this changes mounts and links, and so runs only as the first process of a sandbox's namespaces")
    if sys.argv[1] == "cluster":
        _remount_cgroups()
        _set_up_network(sys.argv[2])
    else:
        _set_up_node()
    # Orphans become children of the first process. Ignoring SIGCHLD makes the kernel reap them.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    Path("ready").touch()
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
