"""A DeviceHandler is a user's own reaction to hardware changes."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from devledger.api import limits
from devledger.api.model import Metadata, Model, Time
from devledger.api.reasons import ConditionType
from devledger.api.spec import Duration, SpecModel, Text, rules, text
from devledger.api.status import ChangeType, Condition

URL_PATTERN = r"https?://[!-~]+"


class HandlerReason(StrEnum):
    READY = "Ready"
    INVALID_SPEC = "InvalidSpec"
    BROKEN_REFERENCE = "BrokenReference"
    FAILING = "Failing"


class SecretKey(SpecModel):
    name: Text
    """A Secret in the handler's namespace."""
    key: Text
    """One of its keys."""


class ValueSource(SpecModel):
    secret_key_ref: SecretKey
    """Where the value is. It is read anew for each message."""


class WebhookSpec(SpecModel):
    model_config = ConfigDict(json_schema_extra=rules(("has(self.url) != has(self.urlFrom)", "set url or urlFrom")))

    url: Annotated[str, *text(URL_PATTERN, "a URL that starts with https:// or http://", 2048)] | None = None
    """Where to post."""
    url_from: ValueSource | None = None
    """In place of `url`, for one that is a secret. It is never shown or logged."""
    format: Literal["CloudEvents", "Slack"] = "CloudEvents"
    """A CloudEvent in JSON, the default, or a message for one of Slack's incoming webhooks."""
    signing_key_from: ValueSource | None = None
    """Signs each message with this key, as Standard Webhooks specifies."""
    ca: str | None = Field(default=None, max_length=65_536)
    """The certificates in PEM form that the receiver's must come from. By default the system's."""
    timeout: Duration = "10s"
    """How long one attempt may take. By default 10s."""


class JobSpec(SpecModel):
    from_cron_job: Text
    """A suspended CronJob in the handler's namespace. Its `jobTemplate` is run on the change's node."""


class HandlerSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("has(self.webhook) || has(self.job) || has(self.cordon) && self.cordon", "set webhook, job or cordon")
        )
    )

    changes: list[ChangeType] = Field(default_factory=list, max_length=16)
    """The kinds of change that it gets. Without any it gets all, and `cordon` takes only the faults."""
    select: str = Field(default="", max_length=limits.SELECTOR_LENGTH)
    """A selector that the device must match, like `model=*H100*`."""
    node_selector: dict[str, Annotated[str, Field(max_length=63)]] = Field(default_factory=dict, max_length=64)
    """Labels that the node must have."""
    lasting: Duration | None = Field(default=None, alias="for")
    """Waits so long, and passes over a change that has been undone meanwhile."""
    give_up_after: Duration = "24h"
    """For how long a change is tried again. By default 24h."""
    webhook: WebhookSpec | None = None
    """Posts a message."""
    job: JobSpec | None = None
    """Starts a Job on the node."""
    cordon: bool = False
    """Cordons the device, within the disruption budget."""


class TestResult(Model):
    action: str
    """`webhook`, `job` or `cordon`."""
    passed: bool
    """Whether it went well."""
    answer: str
    """What came of it."""


class HandlerTest(Model):
    id: str
    """`devledger handler test` asks for a sample by writing a new one."""
    results: list[TestResult] = Field(default_factory=list)
    """The operator's answer."""


class HandlerStatus(Model):
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready`: its spec and what that refers to are sound, and its last attempts went well."""
    delivered: int = 0
    """How many messages, Jobs and cordons it has made."""
    failed: int = 0
    """How many attempts have failed."""
    dropped: int = 0
    """How many of them it has given up."""
    waiting: int = 0
    """On how many nodes changes wait for another attempt."""
    last_error: str = ""
    """Why it is not ready."""
    last_dropped: str | None = None
    """What it gave up last, and why."""
    last_dropped_time: Time | None = None
    """When that was."""
    test: HandlerTest | None = None
    """The last sample that was asked for."""

    @property
    def ready(self) -> Condition | None:
        return next((each for each in self.conditions if each.type == ConditionType.READY), None)


class DeviceHandler(Model):
    """What to do when hardware changes. It is read only in devledger's own namespace."""

    model_config = ConfigDict(  # The name is a label's value on its Jobs and cordons.
        json_schema_extra=rules(("size(self.metadata.name) <= 63", "a handler's name may have 63 characters"))
    )

    metadata: Metadata
    spec: HandlerSpec
    """Which changes, and what to do. Whoever can write it can run the namespace's CronJobs on any node."""
    status: HandlerStatus = Field(default_factory=HandlerStatus)
    """How that has gone."""
