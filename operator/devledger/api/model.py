"""The base of every model: Kubernetes' spelling of field names, and its form of time."""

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

Json = dict[str, Any]
"""An object as it is on the wire. Only the modules at the edge hold one."""

_INITIALISMS = {"id": "ID", "ids": "IDs", "uid": "UID", "mib": "MiB"}


def _wire_name(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(_INITIALISMS.get(word, word.capitalize()) for word in rest)


def now() -> datetime:
    """The present, in the whole seconds that Kubernetes stores."""
    return datetime.now(UTC).replace(microsecond=0)


@lru_cache(maxsize=256)  # Each write of a status repeats nearly all the times of the last.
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


class OpenEnum(StrEnum):
    """A value that only a later release knows is kept as it is, and equals no member."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown


def read_back(spec: Any) -> WrapValidator:
    """For an optional part of a spec where a status repeats it: skips unknown fields, and drops an unknown value."""

    def tolerate(value: object, strictly: ValidatorFunctionWrapHandler) -> object:
        try:
            return strictly(value)
        except ValidationError:
            try:
                return TypeAdapter(spec).validate_python(value, extra="ignore")
            except ValidationError:
                return None

    return WrapValidator(tolerate)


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
