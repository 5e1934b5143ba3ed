"""Handles on the sandbox's processes. The supervisor owns them, so most methods are requests to it."""

import signal
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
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


def read_statuses(folder: Path) -> dict[str, Status]:
    """Returns the status of every supervised process, by name."""
    children = control.call(folder, "status")["children"]
    return {name: Status.model_validate(status) for name, status in children.items()}


class Process:
    def __init__(self, state: State, name: str) -> None:
        self.name = name
        self.log_path = control.log_path(state.folder, name)
        self._state = state

    def _call(self, verb: str, **arguments: object) -> dict[str, int | None]:
        return control.call(self._state.folder, verb, name=self.name, **arguments)

    def launch(self, launch: Launch) -> None:
        """Defines how the process is run, and starts it. It replaces any process of the same name."""
        self._call("add", launch=launch.to_json())

    @property
    def status(self) -> Status:
        return read_statuses(self._state.folder).get(self.name, Status())

    @property
    def pid(self) -> int | None:
        return self.status.pid

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def kill(self) -> None:
        """Sends SIGKILL. The supervisor starts the process again within a second, as systemd would."""
        self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        """Sends a signal."""
        self._call("signal", signal=int(number))

    def stop(self, *, force: bool = False) -> int | None:
        """Stops the process until `start`, and returns its exit status. It gets SIGTERM, or with `force` SIGKILL."""
        number = signal.SIGKILL if force else signal.SIGTERM
        return self._call("stop", signal=int(number))["code"]

    def start(self) -> None:
        self._call("start")

    def restart(self, flags: Sequence[str] = (), env: Mapping[str, str] | None = None, *, force: bool = False) -> None:
        """Stops the process, and starts it with its original flags and variables, plus these."""
        self.stop(force=force)
        self._call("start", flags=list(flags), env=dict(env or {}))

    def forget(self) -> None:
        """Kills the process, and removes it from the supervisor."""
        self._call("forget")

    def _describe_end_of_log(self) -> str:
        _, _, last_line = self.log().strip().rpartition("\n")
        if not last_line:
            return f"{self.log_path} is empty"
        return f"{self.log_path} ends with: {last_line[-300:]}"

    def wait_for(self, what: str, check: Callable[[], T | None], timeout: float = 90) -> T:
        """Waits for something that this process brings about, and gives up as soon as the process fails."""
        crashes_before = self.status.crashes

        def check_while_alive() -> T | None:
            if self.status.crashes > crashes_before:
                raise SandboxError(f"{self.name} failed; {self._describe_end_of_log()}")
            return check()

        return wait_for(what, check_while_alive, timeout, self._describe_end_of_log)


class Component(Process):
    """An agent, an operator or the archive. It is on the host's network, and has probes, metrics and a kubeconfig."""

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
        """Writes its kubeconfig. By default that has the usual server, and keeps the present token."""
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
        """Restarts the process. `server` is a URL to use in place of the API server's, such as a proxy's."""
        self.write_kubeconfig(server=server)
        variables = dict(env or {})
        if server:
            variables["SANDBOX_SERVER"] = server  # Nothing reads this. It makes `Status.altered` true.
        super().restart(flags, variables, force=force)

    def fetch(self, path: str, token: str | None = None) -> tuple[int, str]:
        """Gets a path such as /readyz from the process, and returns the HTTP status and the body."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            response = urllib3.request("GET", self.url + path, headers=headers, retries=False, timeout=10)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{self.name} does not answer: {error}") from error
        return response.status, response.data.decode()

    def wait_until_ready(self, timeout: float = 90) -> None:
        def is_ready() -> bool:
            status, _ = self.fetch("/readyz")
            return status == HTTPStatus.OK

        self.wait_for(f"{self.name} to be ready", is_ready, timeout)

    def metrics(self, name: str | None = None, /, **labels: str) -> list[Sample]:
        """Returns all samples of its metrics, or those with this name and these labels."""
        _, text = self.fetch("/metrics", self._state.admin_token)
        matching = []
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                has_name = name is None or sample.name == name
                if has_name and labels.items() <= sample.labels.items():
                    matching.append(sample)
        return matching

    def metric(self, name: str, /, **labels: str) -> float:
        """Returns the sum of the matching samples."""
        return sum(sample.value for sample in self.metrics(name, **labels))
