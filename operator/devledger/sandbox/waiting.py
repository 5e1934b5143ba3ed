"""Waiting for a condition."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from devledger.sandbox.errors import SandboxError

T = TypeVar("T")


def wait_for(what: str, look: Callable[[], T | None], timeout: float = 90, hint: Callable[[], str] = str) -> T:
    """The first true value of `look`. A connection that fails counts as not yet."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda found: not found) | tenacity.retry_if_exception_type(ConnectionError),
        wait=tenacity.wait_exponential(multiplier=0.02, max=0.2),
        stop=tenacity.stop_after_delay(timeout),
    )
    try:
        found = retrying(look)
    except tenacity.RetryError:
        raise SandboxError("; ".join(filter(None, [f"waited {timeout:g}s for {what}", hint()]))) from None
    assert found is not None
    return found
