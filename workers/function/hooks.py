"""Runs a stage's `when.call`, `unless.call` and `each` functions, as a hidden function stage."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...stages.callables import find_hook
from ...transport.errors import ConfigError, InvalidRequest, StageError

MAX_STUCK = 64  # calls that go on after their requests have ended


class Hooks:
    """Each call has a thread, so that a slow one delays only its own request."""

    def __init__(self, calls: dict[str, str], inline: bool) -> None:
        self._hooks = {option: _load(option, call) for option, call in calls.items()}
        self._inline = inline
        self._stuck: list[threading.Thread] = []

    async def __call__(self, option: str, value: Any) -> Any:
        self._stuck = [thread for thread in self._stuck if thread.is_alive()]
        if len(self._stuck) > MAX_STUCK and not self._inline:
            print(f"{len(self._stuck)} calls have not returned; only a new process frees them")
            os._exit(1)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        outcome: list[Any] = [None, None]

        def work() -> None:
            try:
                outcome[0] = self._call(option, value)
            except Exception as error:
                outcome[1] = error
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self._stuck.append(thread)
            raise
        answer, error = outcome
        if error is not None:
            raise error
        return answer

    def _call(self, option: str, value: Any) -> Any:
        try:
            answer = self._hooks[option](value)
            if option.endswith(".call"):
                return bool(answer)
        except InvalidRequest:
            raise
        except BaseException as error:
            raise StageError(f"{option} raised {type(error).__name__}: {error}") from error
        if not isinstance(answer, list | tuple):
            raise StageError(f"{option}: what it returned is a {type(answer).__name__}, not a list")
        return answer


def _load(option: str, call: str) -> Callable[[Any], Any]:
    try:
        hook: Callable[[Any], Any] = find_hook(option, call)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{option}: {type(error).__name__}: {error}") from error
    return hook
