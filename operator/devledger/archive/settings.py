"""The archive's flags."""

import re

from pydantic import Field, SecretStr, field_validator

from devledger.runtime.settings import Address, Seconds, Settings

_YEAR_SECONDS = 365 * 86400
_LONGEST_RETENTION = 50 * _YEAR_SECONDS


class ArchiveSettings(Settings):
    """Copies holds and hardware changes into a database, and answers for them through the API server.

    Each flag is also a variable: --database-url is DEVLEDGER_DATABASE_URL.
    """

    database_url: SecretStr = SecretStr("sqlite:////var/lib/devledger/archive.db")
    """sqlite:///FILE, or postgresql://USER:PASSWORD@HOST/DATABASE. Pass a password by the variable, from a Secret."""
    retention: Seconds = _YEAR_SECONDS
    """How long, like 365d, a hold is kept after its end."""
    api_listen: Address = Field(default=":9444", min_length=1)
    """HOST:PORT at which the API server calls."""
    service_port: int = Field(default=443, ge=1, le=65535)
    """The port of the archive's Service, which the APIService names."""
    retain_claim: str = ""
    """A PersistentVolumeClaim in the archive's namespace. Its volume gets the reclaim policy Retain."""
    certificate_lifetime: Seconds = _YEAR_SECONDS
    """How long, like 365d, the archive's certificate is valid. It is renewed after two thirds of that."""
    listen: Address = ":9412"
    """HOST:PORT for /healthz, /readyz and /metrics. Empty turns them off."""

    @field_validator("retention", mode="before")
    @classmethod
    def _refuse_minutes(cls, value: object) -> object:
        """Someone who writes `6m` for six months would lose nearly the whole database at the first pruning."""
        if isinstance(value, str) and re.fullmatch("[0-9]+m", value):
            raise ValueError(f'"{value}" would be minutes, not months; write it in days, like 90d')
        return value

    @field_validator("retention")
    @classmethod
    def _cap_retention(cls, seconds: float) -> float:
        """Keeps the start of the retention after 1970, from which stored times count."""
        return min(seconds, _LONGEST_RETENTION)
