"""A USB socket in a real node."""

import itertools
import os
import shutil
import stat

from devledger.sandbox import kernel_log
from tests.support.machine import Machine

HOST_ROOT = "/run/usb-host"


class Socket:
    """A real node shares the machine's sysfs, so the agent looks at a tree of its own, with the node's device files."""

    def __init__(self, node):
        self.node, self.machine = node, Machine(node.path(HOST_ROOT))
        self.machine.plug("1-9", vendor="1d6b", product="0002", interfaces=[])
        self._plugs = itertools.count(300)
        self._port, self._files = None, []

    def plug(self, port, tty, serial="0001A7"):
        staged = Machine(self.node.path(f"{HOST_ROOT}/.staged"))
        staged._address = plug = next(self._plugs)
        self._files = [staged.plug(port, serial=serial, interfaces=[[tty]]), f"/dev/{tty}"]
        shutil.copytree(staged.root / "sys", self.machine.root / "sys", symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(staged.root)
        for path, minor in zip(self._files, (plug, 400 + int(tty[-1])), strict=True):
            self.node.add_device(path, minor)
            os.mknod(self.machine.at(path), stat.S_IFCHR | 0o666, self.node.path(path).stat().st_rdev)
        self._port = port

    def pull(self):
        for path in self._files:
            self.node.path(path).unlink()
            self.machine.at(path).unlink()
        for pattern in (f"bus/usb/devices/{self._port}*", "class/tty/*"):
            for link in (self.machine.root / "sys").glob(pattern):
                link.unlink()
        shutil.rmtree(next(self.machine.root.glob(f"sys/devices/*/*/usb1/{self._port}")))
        self._files = []

    def connect_agent(self):
        """The kernel log stays the node's own file, which is not below this tree."""
        self.node.agent.restart([f"--host-root={HOST_ROOT}", f"--kernel-log={kernel_log.PATH}"])

    def remove(self):
        for tty in self.node.path("/dev").glob("ttyUSB*"):
            tty.unlink()
        for tree in ("/dev/bus", HOST_ROOT):
            shutil.rmtree(self.node.path(tree), ignore_errors=True)
