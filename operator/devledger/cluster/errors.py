"""The ways in which a request to the API server can fail. Callers catch the types that they can handle.

    ApiError
    ├── ServerUnavailableError        502 or 503: wait
    │   └── NoAnswerError             the request did not reach the server, or no answer came back
    ├── ServerTimeoutError            504
    ├── NotLeaderError                the request was not sent
    ├── BadRequestError               400
    ├── UnauthorizedError             401
    ├── ForbiddenError                403: a role, a quota or an admission policy
    │   └── NamespaceTerminatingError
    ├── NotFoundError                 404
    ├── ConflictError                 409: the object has changed, or exists already
    ├── ExpiredError                  410: the resourceVersion is too old
    ├── InvalidError                  422: the schema or an admission policy
    └── TooManyRequestsError          429: rate limiting, or a PodDisruptionBudget

This module imports no HTTP library, so a command that reads only files can catch these errors and still start quickly.
"""

from collections.abc import Mapping


class ApiError(Exception):
    """A request failed. An HTTP status that has no subclass, such as 500, is raised as this class."""

    status: int = 500
    """The HTTP status, or 0 where the server gave none."""

    def __init__(self, message: str, *, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        if status is not None:
            self.status = status
        self.retry_after = retry_after
        """How many seconds the server asked the client to wait."""


class ServerUnavailableError(ApiError):
    """The API server, or a proxy in front of it, is down."""

    status = 503


class NoAnswerError(ServerUnavailableError):
    """The connection failed or timed out. A write may or may not have been applied."""

    status = 0


class ServerTimeoutError(ApiError):
    """The server gave up on the request. For a watch, the resourceVersion is newer than any that the server has."""

    status = 504


class NotLeaderError(ApiError):
    """The client did not send a write, because this replica does not hold the leader Lease."""

    status = 0


class BadRequestError(ApiError):
    """The server could not make sense of the request."""

    status = 400


class UnauthorizedError(ApiError):
    """The server did not accept the credentials."""

    status = 401


class ForbiddenError(ApiError):
    """A role, a quota or an admission policy does not allow the request."""

    status = 403


class NamespaceTerminatingError(ForbiddenError):
    """The namespace is being deleted, so nothing can be created in it."""


class NotFoundError(ApiError):
    """The object does not exist, or the cluster does not serve its kind."""

    status = 404


class ConflictError(ApiError):
    """The object has changed since it was read, or an object of that name exists already."""

    status = 409


class ExpiredError(ApiError):
    """The server no longer has the resourceVersion that a watch or a paged list began with."""

    status = 410


class InvalidError(ApiError):
    """The object's schema or an admission policy rejects the object."""

    status = 422


class TooManyRequestsError(ApiError):
    """The server asks the client to slow down, or a PodDisruptionBudget forbids an eviction for now."""

    status = 429


_ERROR_BY_STATUS: Mapping[int, type[ApiError]] = {
    400: BadRequestError,
    401: UnauthorizedError,
    403: ForbiddenError,
    404: NotFoundError,
    409: ConflictError,
    410: ExpiredError,
    422: InvalidError,
    429: TooManyRequestsError,
    502: ServerUnavailableError,
    503: ServerUnavailableError,
    504: ServerTimeoutError,
}


def error_for_status(status: int, message: str, retry_after: float = 0) -> ApiError:
    """Builds the error of the type that an HTTP status stands for."""
    error_type = _ERROR_BY_STATUS.get(status, ApiError)
    return error_type(message, status=status, retry_after=retry_after)
