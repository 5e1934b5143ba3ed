"""The terminal in which the demo runs its commands. Whatever it shows has really been run."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable

from devledger.api import bundled
from devledger.sandbox.cluster import Sandbox
from devledger.sandbox.errors import SandboxError


class Terminal:
    def __init__(self, sandbox: Sandbox, show: Callable[[str], None]) -> None:
        self.show = show
        self._sandbox = sandbox
        self._examples = bundled.find_bundled_folder("examples")

    def find_example(self, name: str) -> str:
        return str(self._examples / name)

    def run_kubectl(self, *arguments: str) -> str:
        result = self._sandbox.kubectl(*arguments)
        if result.returncode:
            raise SandboxError(f"kubectl {shlex.join(arguments)}: {result.stderr.strip()}")
        return result.stdout.rstrip()

    def run_devledger(self, *arguments: str, with_stderr: bool = True) -> str:
        """Returns the output. With `with_stderr` it has both streams, in the order in which they were written."""
        result = subprocess.run(
            [sys.executable, "-u", "-m", "devledger", *arguments],
            env=os.environ | self._sandbox.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
            text=True,
            check=False,
        )
        if result.returncode:
            raise SandboxError(f"devledger {shlex.join(arguments)}: {(result.stderr or result.stdout).strip()}")
        return result.stdout.rstrip()

    def show_kubectl(self, *arguments: str) -> None:
        self._show_prompt("kubectl", *arguments)
        self.show(self.run_kubectl(*arguments))

    def show_devledger(self, *arguments: str) -> None:
        self._show_prompt("devledger", *arguments)
        self.show(self.run_devledger(*arguments))

    def show_sandbox(self, *arguments: str) -> None:
        self._show_prompt("devledger", "sandbox", *arguments)
        self.show(self.run_devledger("sandbox", *arguments, "--dir", str(self._sandbox.folder)))

    def _show_prompt(self, *words: str) -> None:
        """Shows a command, with the examples' paths as they are in a clone of the repository."""
        shown_words = [word.replace(str(self._examples), "examples") for word in words]
        self.show(f"$ {shlex.join(shown_words)}")
