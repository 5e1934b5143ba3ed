"""The one policy for trying again."""

import logging

import tenacity

from devledger.cluster.errors import ApiError

log = logging.getLogger(__name__)

# The ceiling is low so that work resumes soon after an outage. The jitter spreads a fleet's agents over it.
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, min=0.02, max=6)
_LONGEST_RETRY_AFTER = 15


def _wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.retry_after if isinstance(error, ApiError) else 0
    return max(_BACKOFF(state), min(asked, _LONGEST_RETRY_AFTER))


def until_done(what: str) -> tenacity.AsyncRetrying:
    """Tries for ever while the API server refuses or is away. The work must read present state on each attempt."""

    def report(state: tenacity.RetryCallState) -> None:
        attempt = state.attempt_number
        if state.outcome and attempt.bit_count() == 1:
            # A first failure is routine: a lost race, or a connection that the server had closed.
            level = logging.DEBUG if attempt == 1 else logging.WARNING
            log.log(level, "%s failed (attempt %d): %s", what, attempt, state.outcome.exception())

    return tenacity.AsyncRetrying(retry=tenacity.retry_if_exception_type(ApiError), wait=_wait, before_sleep=report)
