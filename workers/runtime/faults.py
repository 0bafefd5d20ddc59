"""Describes an exception in a stage, for the orchestrator to raise."""

from traceback import format_exception

from ...transport.codec import EncodeError
from ...transport.errors import ConfigError, DeadlineExceeded, InvalidRequest, StageDied, StageError
from ...transport.messages import Fault, name_of_error
from .outlet import StreamDiverged


def fault_of(error: BaseException) -> Fault:
    """Return the fault for an exception. A refusal carries no traceback."""
    if isinstance(error, InvalidRequest | ConfigError):
        return Fault(name_of_error(error), _sendable(error))
    if isinstance(error, StageDied | DeadlineExceeded) and error.stage:  # From a function's call.
        return Fault(name_of_error(error), _sendable(error), _sendable(error.traceback))
    if isinstance(error, StreamDiverged):
        return Fault("StageDied", _sendable(error))
    ours = isinstance(error, StageError | EncodeError)
    message = error if ours else f"{type(error).__name__}: {error}"
    return Fault("StageError", _sendable(message), _sendable("".join(format_exception(error))))


def _sendable(text: object) -> str:
    """Escape lone surrogates, which msgpack cannot encode."""
    return str(text).encode(errors="backslashreplace").decode()
