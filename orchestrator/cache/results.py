"""Answers a stage request from the store, or else sends it to its pool and stores what it gives.

An entry is a frame of the codec, with the request's text and chunks and then its `Done`. So nothing
is pickled, and the frame's checksum finds a damaged file. Any failure of the cache is a miss."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any

from msgspec import structs

from ...stages.daemon_call import DaemonCall
from ...stages.options.common import StageOptions
from ...transport.codec import Codec, DecodeError, EncodeError
from ...transport.messages import Chunk, Done, Emit, Mark, StageEvent, StageStats, TextDelta, joined
from ...transport.values.copying import size_of
from ..pool.pool import StagePool
from ..pool.stage_request import StageRequest
from .keys import Keys, StageState, keys_of, state_of
from .store import Store

log = logging.getLogger("omnistage")
MAX_STREAM_BYTES = 64 * 2**20  # The output of a longer stream is not stored.
LOCK_S = 5.0  # How long an output waits for another process to finish writing.
DISK_S = 60.0  # After this, a request goes on without the disk's answer.
Entry = tuple[list[StageEvent], Done]


class ResultCache:
    """One pipeline's use of a store. It reads on one thread and writes on another."""

    def __init__(self, store: Store) -> None:
        self.store = store
        warn_once = cache(partial(log.warning, "result_cache: %s: %s", store.folder))
        self.reader, self.writer = _Background(warn_once), _Background(warn_once)

    def submit(self, pool: StagePool, options: StageOptions, request: StageRequest) -> None:
        """Do as `pool.submit`. `options` are this pipeline's, since another may have made the pool.

        A streamed input is not known in advance, so it has no key."""
        state = None if request.message.inlet else state_of(pool, request.message)
        if state is None:
            pool.submit(request)
        else:
            request.recorder = _Recorder(self, pool, request, options=options, state=state)


class _Recorder:
    """Looks one stage request up, and after a miss follows it until its output is stored."""

    def __init__(
        self,
        cache: ResultCache,
        pool: StagePool,
        request: StageRequest,
        *,
        options: StageOptions,
        state: StageState,
    ) -> None:
        self._cache, self._pool, self._request = cache, pool, request
        self._options, self._state, self._message = options, state, request.message
        self._keys: Keys | None = None  # None if the output is not to be stored.
        self._events: list[StageEvent] = []
        self._event_bytes = 0
        cache.reader.add(self._read, self._on_read)

    def _read(self, codec: Codec) -> Entry | None:
        keys = self._keys = keys_of(self._options, self._state, self._message, codec)
        codec.keeps_references = self._pool.keeps_references
        for key in keys or ():
            if data := self._cache.store.get(key):
                try:
                    messages: list[Any] = codec.decode(data)
                except DecodeError:
                    continue
                return [emit.event for emit in messages[:-1]], messages[-1]
        return None

    def _on_read(self, entry: Entry | None) -> None:
        request, options = self._request, self._options
        if request.recorder is not self:  # It was cancelled.
            return
        if entry:
            self._reuse(*entry)
            return
        if not request.message.stream and (options.makes_text or options.waits_for_caller):
            # A later request may want the stream, and the output alone does not tell it.
            request.message = structs.replace(request.message, stream=True, keep_items=True)
        self._pool.submit(request)

    def _reuse(self, events: list[StageEvent], done: Done) -> None:
        request, message = self._request, self._message
        for event in (events or self._as_events(done.output)) if message.stream else ():
            if request.recorder is self:
                request.owner.on_event(request, event, 0)
        if self._options.seeded and not done.used_seed:
            for fields in (done.output, done.params):
                if "seed" in fields:
                    fields["seed"] = (message.params | message.inputs)["seed"]
        stats = StageStats(time.perf_counter() - request.arrived, 0, 0, 0, reused=True)
        self._deliver(structs.replace(done, stats=stats))

    def _as_events(self, output: dict[str, Any]) -> list[StageEvent]:
        """Return the stream of a model that first ran with nobody reading it."""
        options = self._options
        text, chunk = (output.get(str(f)) for f in (options.streams_text, options.streams_chunks))
        if options.waits_for_caller:
            return []
        events: list[StageEvent] = [TextDelta(text)] if text and isinstance(text, str) else []
        return events if chunk is None or isinstance(chunk, list) else [*events, Chunk(chunk)]

    def on_event(self, event: StageEvent) -> bool:
        """Record an event, and return whether the request's owner had asked for events."""
        if self._keys and isinstance(event, TextDelta | Chunk):
            self._events.append(event)
            self._event_bytes += size_of(event)
            if self._event_bytes > MAX_STREAM_BYTES:
                self._keys, self._events = None, []
        return self._message.stream

    def on_done(self, done: Done) -> None:
        """Store the output, unless the stage has changed since the key was made. Only then pass it
        on, so that the next request finds it, and before anyone can alter it."""
        if not self._keys or state_of(self._pool, self._message) != self._state:
            self._deliver(done)
            return
        key = self._keys.this_seed if done.used_seed else self._keys.any_seed
        write = partial(self._write, key, done, time.monotonic() + LOCK_S)
        self._cache.writer.add(write, lambda _: self._deliver(done))

    def _write(self, key: str, done: Done, deadline: float, codec: Codec) -> None:
        events: list[Any] = []
        for kind, run in groupby(self._events, type):
            alike: list[Any] = list(run)
            events += [joined(alike)] if kind is TextDelta else alike
        messages: list[Any] = [*(Emit(0, event, Mark(), []) for event in events), done]
        frame = codec.frame([*map(codec.encode, messages)])
        self._cache.store.put(key, frame, max(0, deadline - time.monotonic()))

    def _deliver(self, done: Done) -> None:
        if self._request.recorder is self:
            self._request.recorder = None
            self._pool.deliver(self._request, done)


class _Background:
    """Runs blocking jobs on a thread, in batches, and calls back on the loop in the same order.

    Requests that arrive together thus reach their stage together. A job that fails gives None."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._jobs: list[tuple[Callable[[Codec], Any], Callable[[Any], None]]] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, job: Callable[[Codec], Any], then: Callable[[Any], None]) -> None:
        self._jobs.append((job, then))
        self._task = self._task or asyncio.create_task(self._run_batches())

    async def _run_batches(self) -> None:
        while batch := self._jobs:
            self._jobs = []
            answers: list[Any] = [None] * len(batch)
            running = DaemonCall(partial(self._run, [job for job, _ in batch], answers))
            await asyncio.wait([running], timeout=DISK_S)
            if running.cancel():
                self._warn(f"the disk did not answer within {DISK_S:g} s")
            for (_, then), answer in zip(batch, list(answers), strict=True):
                asyncio.get_running_loop().call_soon(then, answer)
        self._task = None

    def _run(self, jobs: list[Callable[[Codec], Any]], answers: list[Any]) -> None:
        codec = Codec(local=False)
        for index, job in enumerate(jobs):
            try:
                answers[index] = job(codec)
            except (EncodeError, RecursionError):  # The stage's channel names the value at fault.
                pass
            except Exception as error:
                self._warn(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")
