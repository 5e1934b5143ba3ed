"""The base of every model: Kubernetes' spelling of field names, and its form of time."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

Json = dict[str, Any]
"""An object as it is on the wire. Only the modules at the edge hold one."""

_INITIALISMS = {"id": "ID", "ids": "IDs", "uid": "UID"}


def _wire_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(_INITIALISMS.get(word, word.capitalize()) for word in rest)


def now() -> datetime:
    """The present, in the whole seconds that Kubernetes stores."""
    return datetime.now(UTC).replace(microsecond=0)


def format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def lease_time() -> str:
    """The present as a Lease wants it, with exactly six decimals."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


Time = Annotated[
    AwareDatetime,
    PlainSerializer(format_time, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class Model(BaseModel):
    """An immutable value. Unknown fields are skipped, so that an object of a later release can be read."""

    model_config = ConfigDict(
        alias_generator=_wire_name,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
        defer_build=True,
    )

    def to_json(self) -> Json:
        """The wire form, in which a field that is unknown, empty or at its default is left out."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Metadata(Model):
    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: Time | None = None
    labels: dict[str, str] = Field(default_factory=dict)
