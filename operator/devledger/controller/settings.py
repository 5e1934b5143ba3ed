"""The operator's flags. The docstrings here are the text of `devledger operator --help`."""

import re
import socket

from pydantic import Field, field_validator

from devledger.runtime.settings import COPIED_LABELS, Address, CopiedLabels, Seconds, Settings


class OperatorSettings(Settings):
    """Makes an inventory for each node and a binding for each pod with devices, and acts on fingerprint changes.

    Each flag is also a variable: --sweep-period is DEVLEDGER_SWEEP_PERIOD.
    """

    identity: str = Field(default_factory=socket.gethostname, min_length=1)
    """Tells this replica from the others in the leader's Lease. By default the host's name."""
    sweep_period: Seconds = 60
    """How often, like 60s, the agents' Leases are read and anything missed is repaired."""
    copy_label: CopiedLabels = COPIED_LABELS
    """A pod label to copy to its binding, beside the default ones. KEY- leaves one of those out. May be repeated."""
    disruption_budget: str = "10%"
    """How many nodes may be tainted, and how many devices evicted from or cordoned: a number, or a percentage."""
    suspect_period: Seconds = 900
    """How often, like 15m, the devices are ranked while a handler asks for DeviceSuspect."""
    blocker_image: str = ""
    """The image, with `sleep`, of the pods that hold another plugin's cordoned devices. By default its own."""
    pins: bool = False
    """Serves the webhook and places pinned pods."""
    keep_period: Seconds = 60
    """How long, like 60s, a pinned workload's devices are kept for its next pod after the last one has ended."""
    webhook_listen: Address = Field(default=":9443", min_length=1)
    """HOST:PORT of the webhook."""
    certificate_lifetime: Seconds = 365 * 86400
    """How long, like 365d, the webhook's certificate is valid. It is renewed after two thirds of that."""
    listen: Address = ":9411"
    """HOST:PORT for /healthz, /readyz and /metrics. Empty turns them off."""

    @field_validator("disruption_budget")
    @classmethod
    def _check_number_or_percentage(cls, budget: str) -> str:
        if not re.fullmatch(r"[0-9]{1,9}|([0-9]{1,2}|100)%", budget):
            raise ValueError(f'"{budget}" is neither a number nor a percentage, like 10%')
        return budget
