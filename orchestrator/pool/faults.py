"""Turns an unexpected exception in the orchestrator into one request's error."""

import logging

from ...transport.errors import OmniError, StageError

log = logging.getLogger("omnistage")


def reported(error: Exception, stage: str | None = None) -> OmniError:
    """Return an OmniError as it is. Log any other exception, and return a StageError for it."""
    if isinstance(error, OmniError):
        return error
    message = f"the orchestrator could not handle the request: {type(error).__name__}: {error}"
    log.error("%s", message, exc_info=error)
    wrapped = StageError(f"stage {stage!r}: {message}" if stage else message, stage=stage)
    wrapped.__cause__ = error
    return wrapped
