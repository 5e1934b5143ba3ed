"""The settings that every long-running process has. Each is both a flag and a DEVLEDGER_* variable."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from devledger.api import durations, names
from devledger.api.errors import find_first_error

# The labels that are copied from a pod to its binding and its holds by default.
COPIED_LABELS = [
    "app",
    "app.kubernetes.io/name",
    "job-name",
    "batch.kubernetes.io/job-name",
    "team",
    "project",
    # A user sets the first of Kueue's labels, often on the Job alone. Kueue sets the others on each pod that it admits.
    "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/local-queue-name",
    "kueue.x-k8s.io/cluster-queue-name",
]
# Argo CD and Flux would take a binding with one of these labels for an object of their own, and prune it.
_TRACKING_LABELS = re.compile(r"app\.kubernetes\.io/instance|(.+\.)?(argoproj|fluxcd)\.io/.+")


def _parse_seconds(value: object) -> object:
    return durations.parse_duration(value) if isinstance(value, str) else value


def _parse_words(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.startswith("["):  # Repeated flags arrive as a JSON list.
        return json.loads(value)
    return [word.strip() for word in value.split(",") if word.strip()]


def split_address(address: str) -> tuple[str | None, int]:
    """Splits HOST:PORT. The host is None for :PORT, which means all interfaces. An IPv6 host loses its brackets."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdigit() or int(port) > 65535:
        raise ValueError(f'"{address}" is not HOST:PORT or :PORT')
    return host.strip("[]") or None, int(port)


def _validate_address(address: str) -> str:
    if address:
        split_address(address)
    return address


def _reject_tracking_labels(labels: list[str]) -> list[str]:
    for label in labels:
        if _TRACKING_LABELS.fullmatch(label):
            raise ValueError(f"Argo CD or Flux tracks its objects by {label}, and would prune the bindings")
    return labels


def _apply_to_default_labels(words: list[str]) -> list[str]:
    """Returns the default labels with the given keys added. `KEY-` removes a key, as in `kubectl label`."""
    removed = {word.removesuffix("-") for word in words if word.endswith("-")}
    added = [word for word in words if not word.endswith("-")]
    return [key for key in dict.fromkeys(COPIED_LABELS + added) if key not in removed]


Seconds = Annotated[float, BeforeValidator(_parse_seconds), Field(gt=0)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_parse_words)]
Address = Annotated[str, AfterValidator(_validate_address)]
CopiedLabels = Annotated[Words, AfterValidator(_apply_to_default_labels), AfterValidator(_reject_tracking_labels)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="DEVLEDGER_",
        cli_kebab_case=True,
        cli_implicit_flags=True,
        cli_hide_none_type=True,
        use_attribute_docstrings=True,
    )

    kubeconfig: Path | None = None
    """Without it: $KUBECONFIG, ~/.kube/config, or the pod's service account."""
    namespace: str = names.DEFAULT_NAMESPACE
    """Where devledger keeps its Leases."""
    listen: Address = ""
    """HOST:PORT for /healthz, /readyz and /metrics. Empty turns them off."""
    watch_timeout: Seconds = 90
    """A watch that is silent for this long, like 90s, is opened again."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["json", "text"] = "json"


SettingsT = TypeVar("SettingsT", bound=Settings)


def load(settings: type[SettingsT], program: str, arguments: list[str]) -> SettingsT:
    """Reads the flags and variables. For an invalid one it prints one line that names both, and exits with status 2."""
    try:
        return settings(_cli_parse_args=arguments, _cli_prog_name=program)
    except ValidationError as error:
        location, cause = find_first_error(error)
        field = location.partition("[")[0]  # Without the index of a list's item.
        flag = "--" + field.replace("_", "-")
        variable = "DEVLEDGER_" + field.replace("-", "_").upper()
        print(f"{program}: {flag} ({variable}): {cause}", file=sys.stderr)
        sys.exit(2)
