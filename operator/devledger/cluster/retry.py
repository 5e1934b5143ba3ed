"""The retry policy for requests to the API server: exponential backoff with jitter, and no limit on attempts."""

import logging

import tenacity

from devledger.cluster.errors import ApiError

log = logging.getLogger(__name__)

# The ceiling is low so that work resumes soon after an outage. The jitter spreads a fleet's agents over it.
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, min=0.02, max=6)
_LONGEST_RETRY_AFTER_SECONDS = 15


def _compute_delay(state: tenacity.RetryCallState) -> float:
    """Returns the backoff, or the server's Retry-After if that is longer."""
    error = state.outcome.exception() if state.outcome else None
    requested_delay = 0.0
    if isinstance(error, ApiError):
        requested_delay = min(error.retry_after, _LONGEST_RETRY_AFTER_SECONDS)
    return max(_BACKOFF(state), requested_delay)


def retry_until_done(what: str) -> tenacity.AsyncRetrying:
    """Returns a caller that repeats work until it raises no ApiError.

    Use it like `await retry_until_done("listing pods")(work)`.
    The work must read the present state on each attempt. `what` describes it for the log.
    """

    def log_failure(state: tenacity.RetryCallState) -> None:
        attempt = state.attempt_number
        is_power_of_two = attempt.bit_count() == 1  # A long outage then leaves only a few lines.
        if state.outcome and is_power_of_two:
            # A first failure is routine: a lost race, or a connection that the server had closed.
            level = logging.DEBUG if attempt == 1 else logging.WARNING
            log.log(level, "%s failed (attempt %d): %s", what, attempt, state.outcome.exception())

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(ApiError), wait=_compute_delay, before_sleep=log_failure
    )
