"""The base class of every model. It gives fields Kubernetes' camelCase names, and times Kubernetes' format."""

from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from devledger.api import descriptions

Json = dict[str, Any]
"""An unparsed JSON object. Only modules that talk to the outside handle these, and the rest use models."""

_INITIALISMS = {"id": "ID", "ids": "IDs", "uid": "UID", "mib": "MiB"}


def _to_json_name(name: str) -> str:
    """Converts a field's Python name to its JSON name, for example `pod_uid` to `podUID`."""
    first, *rest = name.split("_")
    return first + "".join(_INITIALISMS.get(word, word.capitalize()) for word in rest)


def now() -> datetime:
    """Returns the current time without fractions of a second, which Kubernetes does not store."""
    return datetime.now(UTC).replace(microsecond=0)


@lru_cache(maxsize=256)  # Each write of a status repeats nearly all the times of the last.
def format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def format_lease_time_now() -> str:
    """Returns the current time as a Lease's MicroTime, which must have exactly six decimals."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


Time = Annotated[
    AwareDatetime,
    PlainSerializer(format_time, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class OpenEnum(StrEnum):
    """An enum that tolerates a value from a later release. Such a value is kept as it is, and equals no member."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = value
        unknown._value_ = value
        return unknown


def make_lenient_validator(spec: Any) -> WrapValidator:
    """Builds a lenient validator for an optional part of a spec that a status repeats.

    A spec rejects unknown fields, but a status may have been written by a later release. The validator skips unknown
    fields, and gives None if the value is still invalid.
    """

    def validate_leniently(value: object, validate_strictly: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate_strictly(value)
        except ValidationError:
            try:
                return TypeAdapter(spec).validate_python(value, extra="ignore")
            except ValidationError:
                return None

    return WrapValidator(validate_leniently)


class Model(BaseModel):
    """An immutable value. Unknown fields are skipped, so that an object of a later release can be read."""

    model_config = ConfigDict(
        alias_generator=_to_json_name,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=descriptions.enabled,
        frozen=True,
        defer_build=True,
    )

    def to_json(self) -> Json:
        """Returns the JSON form for the API server. Fields that are at their default are left out."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def replace(self, **changes: object) -> Self:
        """Returns a copy with other values in the named fields. The values are not validated, but the names are."""
        for name in changes:
            if name not in self.__dict__:
                raise TypeError(f"{type(self).__name__} has no field {name!r}")
        return self.model_copy(update=changes)


class Metadata(Model):
    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    generation: int | None = None
    creation_timestamp: Time | None = None
    labels: dict[str, str] = Field(default_factory=dict)
