"""Tells the page why a request has failed. page/status.js has a title and a remedy for each kind of trouble."""

from http import HTTPStatus
from typing import NamedTuple

from devledger.api.errors import InputError
from devledger.api.model import Json
from devledger.cluster.errors import (
    ApiError,
    ForbiddenError,
    NotFoundError,
    ServerTimeoutError,
    ServerUnavailableError,
    UnauthorizedError,
)


class Trouble(NamedTuple):
    kind: str
    status: HTTPStatus
    """The status of the page's own API. It is never 401, which means that the page's token is wrong."""
    message: str


def classify_error(error: InputError | ApiError) -> Trouble:
    message = str(error)
    if isinstance(error, InputError):
        return Trouble("invalid", HTTPStatus.BAD_REQUEST, message)
    if isinstance(error, ForbiddenError):
        return Trouble("forbidden", HTTPStatus.FORBIDDEN, message)
    if isinstance(error, UnauthorizedError):
        return Trouble("unauthorized", HTTPStatus.BAD_GATEWAY, f"The API server answers: {message}")
    if login_error := _find_login_error(error):
        return Trouble("unauthorized", HTTPStatus.BAD_GATEWAY, str(login_error))
    if isinstance(error, NotFoundError):
        return Trouble("notInstalled", HTTPStatus.BAD_GATEWAY, message)
    if isinstance(error, ServerUnavailableError | ServerTimeoutError):
        return Trouble("unreachable", HTTPStatus.BAD_GATEWAY, message)
    return Trouble("refused", HTTPStatus.BAD_GATEWAY, message)


def describe_error(error: InputError | ApiError) -> Json:
    """Returns the error in the form in which the page expects it."""
    trouble = classify_error(error)
    return {"kind": trouble.kind, "message": trouble.message}


def _find_login_error(error: BaseException) -> InputError | None:
    """The client reports a failed credential plugin as a lost connection, with the plugin's error as its cause."""
    cause = error.__cause__
    while cause is not None:
        if isinstance(cause, InputError):
            return cause
        cause = cause.__cause__
    return None
