"""The public class of a conversation."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from msgspec import structs

from ...transport.errors import DeadlineExceeded, InvalidRequest
from ..config.arguments import check_inputs, check_shape, copied, named_inputs, optional_seconds
from ..results import Event, Inputs, Outputs, Params, Request, Result, SeedLike
from .detection.endpoints import TurnDetection
from .live.live import Live
from .live.settings import Settings
from .state import SessionState
from .turn import Turn

DETECTION = TurnDetection()


class Session:
    """A conversation, from `Orchestrator.session`. Its turns run in the order of their calls."""

    def __init__(self, state: SessionState, defaults: Request) -> None:
        self._state, self._defaults = state, defaults
        self._lock = asyncio.Lock()
        self._listening = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the turn that is running, and refuse later ones. `history` can still be read."""
        self._state.close()

    @property
    def history(self) -> list[dict[str, Any]]:
        """A copy of the messages so far, in OpenAI's form."""
        return self._state.history.export()

    async def generate(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
    ) -> Result:
        """Run one turn and return its result. A turn that fails leaves the history as it was."""
        whole = Request(request, seed, params, request_id, timeout, priority, outputs)
        async with self._turn(whole, streams=False, keep_items=True) as events:
            result = await anext(events)
        assert isinstance(result, Result)
        return result

    @asynccontextmanager
    async def stream(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        keep_items: bool = False,
        outputs: Outputs | None = None,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yield a turn's events, the last being its Result. Leaving the block aborts the turn."""
        whole = Request(request, seed, params, request_id, timeout, priority, outputs)
        async with self._turn(whole, streams=True, keep_items=keep_items) as events:
            yield events

    @asynccontextmanager
    async def listen(
        self,
        *,
        turn_detection: TurnDetection | None = DETECTION,
        speak: bool = True,
        inputs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        params: Params | None = None,
        priority: int = 0,
    ) -> AsyncIterator[Live]:
        """Take turns from live audio until the block ends.

        Without `turn_detection`, a turn ends at `Live.commit`. With `speak=False`, answers have no
        sound. The other keywords apply to every turn."""
        if not isinstance(turn_detection, TurnDetection | None):
            raise InvalidRequest("turn_detection: expected a TurnDetection or None")
        request = self._with_defaults(Request(inputs or {}, seed, params, priority=priority))
        check_inputs(self._state.roles.config, request.inputs)
        self._state.roles.check_params(request.params or {})
        await self._wait_for_turn(None)
        self._listening = True
        try:
            live = Live(self._state, Settings(request, turn_detection, speak))
            async with live._running():
                yield live
        finally:
            self._listening = False
            self._lock.release()

    @asynccontextmanager
    async def _turn(
        self, request: Request, *, streams: bool, keep_items: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        state, request = self._state, self._with_defaults(request)
        timeout = await self._wait_for_turn(optional_seconds("timeout", request.timeout))

        def end() -> None:  # The next turn may start before the caller has left this one's block.
            state.on_close = None
            state.count_request(-1)
            self._lock.release()

        state.count_request(1)
        try:
            request = structs.replace(request, timeout=timeout)
            turn = Turn(state, request, streams=streams, keep_items=keep_items, on_end=end)
        except BaseException:
            end()
            raise
        if not turn.has_ended:
            state.on_close = turn.runner.fail
        try:
            yield turn.events
        finally:
            turn.runner.abort()

    async def _wait_for_turn(self, timeout: float | None) -> float | None:
        """Take the lock once the earlier turns have ended. Return what is left of `timeout`."""
        if self._listening:
            raise InvalidRequest("the session is listening; use `live.add` and `live.answer`")
        began, waits = time.monotonic(), self._lock.locked()
        try:
            async with asyncio.timeout(timeout):
                await self._lock.acquire()
        except TimeoutError:
            message = f"the session's earlier turns did not finish within {timeout:g} s"
            raise DeadlineExceeded(message) from None
        try:
            self._state.check_open()
        except BaseException:
            self._lock.release()
            raise
        return max(0, timeout - (time.monotonic() - began)) if timeout and waits else timeout

    def _with_defaults(self, request: Request) -> Request:
        """Add the session's settings. The values are copied, since the turn may have to wait."""
        defaults, given = self._defaults, copied("params", request.params or {})
        check_shape(self._state.roles.config, given)
        usual = defaults.params or {}
        return structs.replace(
            request,
            inputs=copied("inputs", named_inputs(request.inputs)),
            params={s: {**usual.get(s, {}), **given.get(s, {})} for s in {**usual, **given}},
            tenant=defaults.tenant,
            cache_salt=defaults.cache_salt,
        )
