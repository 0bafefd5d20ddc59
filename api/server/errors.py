"""Maps every failure to an HTTP status and an error body in OpenAI's format."""

import logging
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from ..orchestrator.routes.arguments import InvalidField
from ..transport.errors import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    PromptTooLong,
    StageAsleep,
    StageDied,
)

log = logging.getLogger("omnistage")
REQUEST_ID = ContextVar("request_id", default="")  # Of the call that is being answered, for logs.
RETRY_LATER = {"retry-after": "1"}
NO_RETRY = {"x-should-retry": "false"}  # OpenAI's clients would run a failed request twice more.
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The status, code and headers for each error. The first class that matches counts.
_RESPONSES: dict[type[OmniError], tuple[int, str, dict[str, str]]] = {
    StageAsleep: (503, "stage_asleep", {}),
    PromptTooLong: (400, "context_length_exceeded", {}),
    InvalidRequest: (400, "invalid_request", {}),
    Overloaded: (429, "overloaded", RETRY_LATER),
    StageDied: (503, "stage_died", NO_RETRY),
    Aborted: (503, "aborted", RETRY_LATER),
    # This is the client's doing: it set the timeout, or it stopped reading.
    DeadlineExceeded: (408, "timeout", NO_RETRY),
    OmniError: (500, "stage_error", NO_RETRY),
}


class Problem(Struct):
    """What went wrong. `param` names the field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(Struct):
    """The body of every error response."""

    error: Problem


class APIError(Exception):
    """An error to send to the client, with its HTTP status."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        text = message if len(message) <= 2000 else f"{message[:1000]} … {message[-1000:]}"
        self.problem = Problem(text.encode(errors="replace").decode(), kind, param, code)


def invalid(field: str, problem: str) -> APIError:
    return APIError(400, "invalid_request", f"{field}: {problem}", field)


def unsupported(field: str, value: Any, supported: Collection[Any], why: str = "") -> APIError:
    offered = ", ".join(map(str, supported)) or "none"
    message = f"{field}: {value!r} is not supported{why}; supported: {offered}"
    return APIError(400, "unsupported_value", message, field)


def check_supported(field: str, value: Any, supported: Collection[Any], why: str = "") -> None:
    if value not in supported:
        raise unsupported(field, value, supported, why)


def as_api_error(error: Exception) -> APIError:
    """Convert any exception. Tracebacks and stage output go to the log, and never to a client."""
    if isinstance(error, APIError):
        return error
    if not isinstance(error, OmniError):
        log.error("request %s: the server failed", REQUEST_ID.get(), exc_info=error)
        message = "the server failed; its log says why"
        return APIError(500, "internal_error", message, headers=NO_RETRY)
    status, code, headers = next(v for kind, v in _RESPONSES.items() if isinstance(error, kind))
    message = str(error)
    if code in ("stage_error", "stage_died"):
        log.error("request %s: %s\n%s", REQUEST_ID.get(), error, error.traceback)
        message = message.partition("\n")[0]
    field = error.field if isinstance(error, InvalidField) else None
    return APIError(status, code, message, field, headers=headers)
