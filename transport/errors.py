"""The errors that omnistage raises, and phrases that many of their messages share."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any


class OmniError(Exception):
    """The base class of every error that omnistage raises.

    `stage` names the stage where it happened, and `outputs` holds what the request's finished
    stages made. After an RPC, `answers` holds each replica's answer or error, by its index."""

    def __init__(self, message: str, *, stage: str | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.stage = stage
        self.traceback = traceback
        self.outputs: dict[str, Any] = {}
        self.answers: dict[int, Any] = {}
        if traceback:
            self.add_note(f"\nIn the stage:\n{traceback.rstrip()}")


class ConfigError(OmniError):
    """The pipeline's description is wrong."""


class InvalidRequest(OmniError):
    """A request's inputs or parameters are wrong."""


class PromptTooLong(InvalidRequest):
    """A prompt does not fit into a language model's context."""


class StageAsleep(InvalidRequest):
    """The request or call needs a stage that `sleep` has stopped."""


class StageError(OmniError):
    """Code in a stage raised. `traceback` is from the stage's process."""


class StageDied(OmniError):
    """A stage's process ended."""


class Overloaded(OmniError):
    """The pipeline already holds `max_requests` requests, or a replica too many RPCs."""


class Aborted(OmniError):
    """The request was aborted, or the orchestrator was closed."""


class DeadlineExceeded(OmniError):
    """A request, an RPC, an unread stream or a stage's loading ran out of time."""


def copy_of(error: OmniError, message: str | None = None) -> OmniError:
    """Copy an error for one of several waiters, since it will carry that waiter's outputs."""
    return type(error)(message or str(error), stage=error.stage, traceback=error.traceback)


def renamed(error: OmniError, old: str, new: str) -> OmniError:
    """Return the error of a stage that pipelines share, under one pipeline's name for the stage."""
    if old == new or error.stage != old:
        return error
    copy = copy_of(error, str(error).replace(f"stage {old!r}", f"stage {new!r}", 1))
    copy.stage = new
    return copy


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with the nearest valid name or else all of them."""
    names = sorted(known)
    name = name[:200] if isinstance(name, str) else name  # A client may send megabytes.
    if nearest := difflib.get_close_matches(str(name)[:200].lower(), names, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; valid: {', '.join(names) or 'none'}"


def a_stage(type: str) -> str:
    """Return a phrase such as "a text stage" or "an openai stage"."""
    return f"{'an' if type.startswith(tuple('aeiou')) else 'a'} {type} stage"


def listed(items: Sequence[str], joint: str = ", ") -> str:
    """Join the first eight items, and say how many more there are."""
    more = f"{joint}and {len(items) - 8} more" if len(items) > 8 else ""
    return joint.join(items[:8]) + more
