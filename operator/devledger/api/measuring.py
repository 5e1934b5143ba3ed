"""What an agent can measure of the use of its node's devices."""

from pydantic import Field

from devledger.api.model import Model, OpenEnum


class Measure(OpenEnum):
    PROCESSES = "Processes"
    ACTIVITY = "Activity"
    PROCESS_ACTIVITY = "ProcessActivity"
    MEMORY = "Memory"
    ENERGY = "Energy"


class Measuring(Model):
    method: str | None = None
    """How the devices are read: `NVML`, `DRM` or `OpenFiles`. It is absent if they are not read at all."""
    resources: list[str] = Field(default_factory=list)
    """The resources that the devices belong to."""
    measured: list[Measure] = Field(default_factory=list)
    """What is measured. `Activity` tells whether a device works, and `ProcessActivity` which of its processes do."""
    message: str = ""
    """Why the rest is not measured."""
    failed: bool = False
    """If true, the latest reading of the devices has failed or hung, and `message` says how."""

    def has(self, measure: Measure) -> bool:
        return measure in self.measured
