"""A DeviceHandler is a user's own reaction to hardware changes."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from devledger.api import limits
from devledger.api.model import Metadata, Model, Time
from devledger.api.reasons import ConditionType
from devledger.api.retest import RetestSpec
from devledger.api.spec import Duration, SpecModel, Text, cel_rules, matches_pattern
from devledger.api.status import CORDON_CHANGES, ChangeType, Condition

URL_PATTERN = r"https?://[!-~]+"

_DELIVERED_TYPES = [change_type.value for change_type in ChangeType if change_type not in CORDON_CHANGES]
_DeliveredType = Annotated[ChangeType, WithJsonSchema({"type": "string", "enum": _DELIVERED_TYPES})]


class HandlerReason(StrEnum):
    READY = "Ready"
    INVALID_SPEC = "InvalidSpec"
    BROKEN_REFERENCE = "BrokenReference"
    FAILING = "Failing"
    BUDGET_EXCEEDED = "DisruptionBudgetExceeded"
    RANKING_FAILED = "RankingFailed"


class SecretKey(SpecModel):
    name: Text
    """The name of a Secret in the handler's namespace."""
    key: Text
    """The key in that Secret."""


class ValueSource(SpecModel):
    secret_key_ref: SecretKey
    """The Secret and key that hold the value. The value is read again for each message."""


class WebhookSpec(SpecModel):
    model_config = ConfigDict(json_schema_extra=cel_rules(("has(self.url) != has(self.urlFrom)", "set url or urlFrom")))

    url: Annotated[str, *matches_pattern(URL_PATTERN, "a URL that starts with https:// or http://", 2048)] | None = None
    """The URL to post to."""
    url_from: ValueSource | None = None
    """Reads the URL from a Secret, in place of `url`. Such a URL is never shown or logged."""
    format: Literal["CloudEvents", "Slack"] = "CloudEvents"
    """`CloudEvents`, the default, posts a CloudEvent in JSON. `Slack` posts a message for a Slack incoming webhook."""
    signing_key_from: ValueSource | None = None
    """Signs each message with this key, as Standard Webhooks specifies."""
    ca: str | None = Field(default=None, max_length=65_536)
    """The CA certificates, in PEM form, that verify the receiver. By default the system's certificates are used."""
    timeout: Duration = "10s"
    """How long one attempt may take. The default is 10s."""


class JobSpec(SpecModel):
    from_cron_job: Text
    """The name of a suspended CronJob in the handler's namespace. Its `jobTemplate` is run on the changed node."""


class HandlerSpec(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("has(self.webhook) || has(self.job) || has(self.cordon) && self.cordon", "set webhook, job or cordon"),
            ("!has(self.retest) || has(self.cordon) && self.cordon", "retest needs cordon: true"),
        )
    )

    changes: list[_DeliveredType] = Field(default_factory=list, max_length=16)
    """The types of change to react to. If there are none, the handler gets all but `DeviceSuspect`,
    `HoldIdle` and `UnheldUse`, and `cordon` acts only on faults.
    """
    select: str = Field(default="", max_length=limits.SELECTOR_LENGTH)
    """A selector that the device must match, like `model=*H100*`."""
    node_selector: dict[str, Annotated[str, Field(max_length=63)]] = Field(default_factory=dict, max_length=64)
    """The labels that the node must have."""
    lasting: Duration | None = Field(default=None, alias="for")
    """How long to wait before reacting. A change that is undone within this time is skipped. Without it, only the
    cordon of a vanished device waits, for `onChange.after`.
    """
    give_up_after: Duration = "24h"
    """How long to keep retrying a change. The default is 24h."""
    webhook: WebhookSpec | None = None
    """Posts a message to a URL."""
    job: JobSpec | None = None
    """Starts a Job on the node."""
    cordon: bool = False
    """Cordons the device, within the disruption budget."""
    retest: RetestSpec | None = None
    """Tests each device that this handler has cordoned once it is healthy, and lifts that cordon if it passes. A device
    that the handler cordons for the third time in 30 days is not tested.
    """


class TestResult(Model):
    action: str
    """The action that was tested: `webhook`, `job` or `cordon`."""
    passed: bool
    """Whether the action passed the test."""
    answer: str
    """A human-readable description of the result."""


class HandlerTest(Model):
    id: str
    """Identifies the test. `devledger handler test` requests a test by writing a new ID."""
    results: list[TestResult] = Field(default_factory=list)
    """The operator's result for each action."""


class HandlerStatus(Model):
    conditions: list[Condition] = Field(default_factory=list)
    """`Ready` is true while the spec and the objects that it refers to are valid, and the last attempts succeeded."""
    delivered: int = 0
    """How many messages, Jobs and cordons the handler has delivered."""
    failed: int = 0
    """How many attempts have failed."""
    dropped: int = 0
    """How many messages, Jobs and cordons the handler has given up on."""
    waiting: int = 0
    """How many nodes have changes that wait for another attempt, or for the disruption budget."""
    held_back: int = 0
    """How many devices wait to be cordoned until the disruption budget has room."""
    last_error: str = ""
    """Why the handler is not ready."""
    last_dropped: str | None = None
    """What the handler last gave up on, and why."""
    last_dropped_time: Time | None = None
    """When the handler last gave up on a change."""
    test: HandlerTest | None = None
    """The last test that was requested, and its results."""

    @property
    def ready(self) -> Condition | None:
        for condition in self.conditions:
            if condition.type == ConditionType.READY:
                return condition
        return None


class DeviceHandler(Model):
    """A reaction to hardware changes. Only handlers in devledger's own namespace take effect."""

    model_config = ConfigDict(  # The name is a label's value on its Jobs and cordons.
        json_schema_extra=cel_rules(("size(self.metadata.name) <= 63", "a handler's name may have 63 characters"))
    )

    metadata: Metadata
    spec: HandlerSpec
    """Which changes to react to, and how. Anyone who can write it can run the namespace's CronJobs on any node."""
    status: HandlerStatus = Field(default_factory=HandlerStatus)
    """How the handler's deliveries have gone."""
