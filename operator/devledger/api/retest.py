"""A test of a cordoned device: how it is asked for, and how each of its runs has ended."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from devledger.api.model import Model, OpenEnum, Time
from devledger.api.spec import SpecModel, matches_pattern

MAX_PASSES = 10
MAX_LISTED_RUNS = 2 * MAX_PASSES

_CronJobName = Annotated[str, *matches_pattern(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", "the name of a CronJob", 52)]


class RetestSpec(SpecModel):
    from_cron_job: _CronJobName
    """The name of a suspended CronJob in devledger's namespace. Its `jobTemplate` is run on the cordoned device."""
    passes: int = Field(default=1, ge=1, le=MAX_PASSES)
    """How many runs in a row must pass. The default is 1."""


class RetestRequest(Model):
    id: str = Field(min_length=1, max_length=253)
    """Identifies the request, so a new ID asks for the test again. If several cordons of a device have one ID, they
    share the runs, and are lifted together.
    """
    from_cron_job: _CronJobName
    """The name of a suspended CronJob in devledger's namespace. Its `jobTemplate` is run on the cordoned device."""
    passes: int = Field(default=1, ge=1, le=MAX_PASSES)
    """How many runs in a row must pass. The default is 1."""


class RunResult(OpenEnum):
    RUNNING = "Running"
    PASSED = "Passed"
    FAILED = "Failed"
    TIMED_OUT = "TimedOut"
    NOT_STARTED = "NotStarted"
    WRONG_DEVICE = "WrongDevice"
    CANCELLED = "Cancelled"
    SKIPPED = "Skipped"


class RetestRun(Model):
    request: str
    """The `id` of the request that this run belongs to."""
    cron_job: str
    """The CronJob whose template is run."""
    job: str
    """The name of the Job, in devledger's namespace. It does not exist if the run ended before it could be created."""
    device: str
    """The ID that the pod's binding must name."""
    resource: str
    """The device's resource, or its DRA driver."""
    result: RunResult
    """`Running` until the run ends. Any result other than `Passed` then ends the request, and keeps the cordon."""
    message: str
    """A human-readable explanation of the result."""
    started_at: Time
    """When the operator began the run."""
    finished_at: Time | None = None
    """When the operator saw its end."""

    @property
    def keeps_cordon(self) -> bool:
        """Whether the run has ended without passing."""
        return self.result not in (RunResult.RUNNING, RunResult.PASSED)

    def describe(self) -> str:
        return f"the test {self.cron_job} {self.message}"


def find_running(runs: Iterable[RetestRun]) -> RetestRun | None:
    for run in runs:
        if run.result is RunResult.RUNNING:
            return run
    return None
