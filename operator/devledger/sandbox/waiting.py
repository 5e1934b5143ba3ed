"""Polls until a condition holds."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from devledger.sandbox.errors import SandboxError

T = TypeVar("T")


def wait_for(what: str, check: Callable[[], T | None], timeout: float = 90, hint: Callable[[], str] = str) -> T:
    """Calls `check` until it returns a true value, and returns that. A ConnectionError counts as "not yet".

    After `timeout` seconds it raises a SandboxError that names `what`, followed by the text that `hint` returns.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda result: not result) | tenacity.retry_if_exception_type(ConnectionError),
        wait=tenacity.wait_exponential(multiplier=0.02, max=0.2),
        stop=tenacity.stop_after_delay(timeout),
    )
    try:
        result = retrying(check)
    except tenacity.RetryError:
        message = f"waited {timeout:g}s for {what}"
        hint_text = hint()
        if hint_text:
            message += f"; {hint_text}"
        raise SandboxError(message) from None
    assert result is not None
    return result
