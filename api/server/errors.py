"""Every failure as an HTTP status and a body of OpenAI's shape."""

import logging
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from ..transport.errors import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    StageAsleep,
    StageDied,
)

log = logging.getLogger("omnistage")
LATER = {"retry-after": "1"}
_NEVER = {"x-should-retry": "false"}  # OpenAI's clients would run a failed request twice more
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_KINDS: dict[type[OmniError], tuple[int, str, dict[str, str]]] = {
    StageAsleep: (503, "stage_asleep", {}),
    InvalidRequest: (400, "invalid_request", {}),
    Overloaded: (429, "overloaded", LATER),
    StageDied: (503, "stage_died", _NEVER),
    Aborted: (503, "aborted", LATER),
    DeadlineExceeded: (408, "timeout", _NEVER),  # the client set it, or did not read
    OmniError: (500, "stage_error", _NEVER),
}


class Problem(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(Struct):
    error: Problem


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        text = message if len(message) <= 2000 else f"{message[:1000]} … {message[-1000:]}"
        self.problem = Problem(text.encode(errors="replace").decode(), kind, param, code)


def invalid(field: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_request", f"{field}: {problem}", field)


def unsupported(field: str, value: Any, supported: Any, why: str = "") -> Refusal:
    offered = ", ".join(map(str, supported)) or "none"
    message = f"{field}: {value!r} is not supported{why}; supported: {offered}"
    return Refusal(400, "unsupported_value", message, field)


def refusal_of(error: Exception) -> Refusal:
    """Tracebacks and what a stage printed go to the log, and never to a client."""
    if isinstance(error, Refusal):
        return error
    if not isinstance(error, OmniError):
        log.error("the server failed", exc_info=error)
        return Refusal(500, "internal_error", "the server failed; its log says why", None, _NEVER)
    status, code, headers = next(v for kind, v in _KINDS.items() if isinstance(error, kind))
    if code in ("stage_error", "stage_died"):
        log.error("%s\n%s", error, error.traceback)
        return Refusal(status, code, str(error).partition("\n")[0], None, headers)
    return Refusal(status, code, str(error), None, headers)
