"""Describes an exception in a stage, for the orchestrator to raise."""

from traceback import format_exception

from ...transport.codec import EncodeError
from ...transport.errors import ConfigError, InvalidRequest, PromptTooLong, StageError
from ...transport.messages import Fault
from .outlet import StreamDiverged


def fault_of(error: BaseException) -> Fault:
    """Return the fault for an exception. Only a `StageError` carries a traceback."""
    if isinstance(error, PromptTooLong):
        return Fault("PromptTooLong", _sendable(error))
    if isinstance(error, InvalidRequest):
        return Fault("InvalidRequest", _sendable(error))
    if isinstance(error, ConfigError):
        return Fault("ConfigError", _sendable(error))
    if isinstance(error, StreamDiverged):
        return Fault("StageDied", _sendable(error))
    ours = isinstance(error, StageError | EncodeError)
    message = error if ours else f"{type(error).__name__}: {error}"
    return Fault("StageError", _sendable(message), _sendable("".join(format_exception(error))))


def _sendable(text: object) -> str:
    """Escape lone surrogates, which msgpack cannot encode."""
    return str(text).encode(errors="backslashreplace").decode()
