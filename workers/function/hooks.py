"""Runs a stage's `when.call`, `unless.call` and `each` functions, as a hidden function stage."""

import os
from typing import Any

from ...stages.callables import find_hook
from ...stages.daemon_call import DaemonCall
from ...transport.errors import ConfigError, InvalidRequest, StageError

MAX_STUCK = 64  # Calls that still run after their requests have ended.


class Hooks:
    """Calls each hook on a thread of its own, so that a slow one delays only its own request.

    `calls` maps each option, such as `when.call`, to the function that it names."""

    def __init__(self, calls: dict[str, str], inline: bool) -> None:
        self._hooks = {option: _load(option, call) for option, call in calls.items()}
        self._inline = inline
        self._abandoned: list[DaemonCall] = []

    async def __call__(self, option: str, value: Any) -> Any:
        self._abandoned = [call for call in self._abandoned if call.thread.is_alive()]
        if len(self._abandoned) > MAX_STUCK and not self._inline:
            print(f"{len(self._abandoned)} calls have not returned; only a new process frees them")
            os._exit(1)
        call = DaemonCall(lambda: self._call(option, value))
        try:
            return await call
        finally:
            if call.cancelled():
                self._abandoned.append(call)

    def _call(self, option: str, value: Any) -> Any:
        """Return a condition's truth value, or the list that an `each` function gives."""
        try:
            answer = self._hooks[option](value)
            if option.endswith(".call"):  # A condition. The other hooks are those of `each`.
                return bool(answer)
        except InvalidRequest:
            raise
        except BaseException as error:
            raise StageError(f"{option} raised {type(error).__name__}: {error}") from error
        if not isinstance(answer, list | tuple):
            raise StageError(f"{option}: its result is a {type(answer).__name__}, not a list")
        return answer


def _load(option: str, call: str) -> Any:
    try:
        return find_hook(option, call)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{option}: {type(error).__name__}: {error}") from error
