"""A handle on one supervised process."""

import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import urllib3
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from devledger.sandbox import control, credentials
from devledger.sandbox.control import Launch, Status
from devledger.sandbox.errors import SandboxError
from devledger.sandbox.options import State
from devledger.sandbox.waiting import wait_for

T = TypeVar("T")


def statuses(folder: Path) -> dict[str, Status]:
    return {name: Status.model_validate(each) for name, each in control.call(folder, "status")["children"].items()}


class Process:
    def __init__(self, state: State, name: str) -> None:
        self.name = name
        self.log_path = control.log_path(state.folder, name)
        self._state = state

    def _call(self, verb: str, **arguments: object) -> dict[str, int | None]:
        return control.call(self._state.folder, verb, name=self.name, **arguments)

    def launch(self, launch: Launch) -> None:
        """Says how it is run, and starts it."""
        self._call("add", launch=launch.to_json())

    @property
    def status(self) -> Status:
        return statuses(self._state.folder).get(self.name, Status())

    @property
    def pid(self) -> int | None:
        return self.status.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def kill(self) -> None:
        """kill -9. It comes back by itself within a second, as under systemd."""
        self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        self._call("signal", signal=int(number))

    def stop(self, *, force: bool = False) -> int | None:
        """Ends it until `start`, by SIGTERM or with `force` by kill -9, and returns its exit status."""
        return self._call("stop", signal=int(signal.SIGKILL if force else signal.SIGTERM))["code"]

    def start(self) -> None:
        self._call("start")

    def restart(self, flags: Sequence[str] = (), env: Mapping[str, str] | None = None, *, force: bool = False) -> None:
        """Starts it anew with its original flags and variables, plus these."""
        self.stop(force=force)
        self._call("start", flags=list(flags), env=dict(env or {}))

    def forget(self) -> None:
        """Ends it for good."""
        self._call("forget")

    def _last_words(self) -> str:
        last = self.log().strip().rpartition("\n")[2][-300:]
        return f"{self.log_path} ends with: {last}" if last else f"{self.log_path} is empty"

    def wait_for(self, what: str, look: Callable[[], T | None], timeout: float = 90) -> T:
        """Waits for something that this process brings about, and gives up as soon as the process fails."""
        before = self.status

        def look_while_alive() -> T | None:
            if self.status.crashes > before.crashes:
                raise SandboxError(f"{self.name} failed; {self._last_words()}")
            return look()

        return wait_for(what, look_while_alive, timeout, self._last_words)


class Component(Process):
    """One of devledger's own. It listens on the host's loopback, and reaches the API server from there."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._state.ports[self.name]}"

    @property
    def kubeconfig(self) -> Path:
        return self._state.folder / "kubeconfigs" / self.name

    @property
    def token(self) -> str:
        return credentials.read_token(self.kubeconfig)

    def write_kubeconfig(self, *, server: str | None = None, token: str | None = None) -> None:
        server = server or self._state.options.servers.get(self.name, self._state.server)
        credentials.write_kubeconfig(self.kubeconfig, server, self._state.pki / "ca.crt", token or self.token)

    def restart(
        self,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        *,
        force: bool = False,
        server: str | None = None,
    ) -> None:
        """`server` is a URL to use in place of the API server's, such as a proxy's."""
        self.write_kubeconfig(server=server)
        super().restart(flags, {**(env or {}), **({"SANDBOX_SERVER": server} if server else {})}, force=force)

    def fetch(self, path: str) -> tuple[int, str]:
        try:
            response = urllib3.request("GET", self.url + path, retries=False, timeout=10)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{self.name} does not answer: {error}") from error
        return response.status, response.data.decode()

    def wait_until_ready(self, timeout: float = 90) -> None:
        self.wait_for(f"{self.name} to be ready", lambda: self.fetch("/readyz")[0] == 200, timeout)

    def metrics(self, name: str | None = None, /, **labels: str) -> list[Sample]:
        """Its samples, or those with this name and these labels."""
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return [each for each in samples if name in (None, each.name) and labels.items() <= each.labels.items()]

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the matching samples."""
        return sum(sample.value for sample in self.metrics(name, **labels))
