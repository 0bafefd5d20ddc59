"""Records requests' paths through the stages, and writes them in Chrome's trace format.

The stages' clocks need no adjusting: `perf_counter` is the same in all of a machine's processes."""

import copy
import heapq
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from ..transport.messages import Stepped

log = logging.getLogger("omnistage")
MAX_ENTRIES = 1_000_000  # requests, their stage requests, and each of those in each step
Event = dict[str, Any]


@dataclass(slots=True)
class Span:
    """The time that a request, or one of its stage requests, took."""

    request: str
    began: float
    ended: float | None = None
    outcome: str = "unfinished"
    after: list["Span"] = field(default_factory=list)  # whose outputs it waited for
    first_step: float | None = None
    last_step: float = 0
    steps: int = 0

    def end(self, outcome: str) -> None:
        if self.ended is None:
            self.ended, self.outcome = time.perf_counter(), outcome


class Timeline:
    """The spans and steps of the requests made while it records, up to MAX_ENTRIES."""

    def __init__(self, stages: list[str]) -> None:
        self._began = self._now = time.perf_counter()
        self._requests: list[Span] = []
        self._stage_spans: dict[str, dict[int, Span]] = {stage: {} for stage in stages}
        self._steps: list[tuple[str, int, Stepped]] = []
        self._room = MAX_ENTRIES

    @property
    def recording(self) -> bool:
        return self._room > 0

    def stop(self) -> None:
        self._room = 0

    def _spend(self, entries: int) -> None:
        if 0 < self._room <= entries:
            log.warning("the timeline is full at %d entries, and records no more", MAX_ENTRIES)
        self._room -= entries

    def add_request(self, span: Span) -> None:
        self._spend(1)
        self._requests.append(span)

    def add_stage_request(self, stage: str, id: int, span: Span) -> None:
        self._spend(1)
        self._stage_spans[stage][id] = span

    def on_step(self, stage: str, replica: int, step: Stepped) -> None:
        if self.recording:
            self._spend(len(step.ids))
            self._steps.append((stage, replica, step))
        for id in step.ids:
            if (span := self._stage_spans[stage].get(id)) and span.ended is None:
                span.first_step, span.last_step = span.first_step or step.began, step.ended
                span.steps += 1

    def snapshot(self) -> Self:
        """Return a copy for another thread to write, while this one goes on recording."""
        frozen = copy.copy(self)
        frozen._now = time.perf_counter()
        frozen._requests, frozen._steps = list(self._requests), list(self._steps)
        frozen._stage_spans = {stage: dict(spans) for stage, spans in self._stage_spans.items()}
        return frozen

    def write(self, path: Path) -> None:
        encoder = msgspec.json.Encoder()
        with path.open("wb") as file:
            for number, event in enumerate(self._events()):
                file.write(b",\n" if number else b'{"traceEvents": [\n')
                file.write(encoder.encode(event))
            file.write(b"\n]}\n")

    def _events(self) -> Iterator[Event]:
        """Yield a process for the requests, and one for each stage with its steps and spans."""
        groups = {"requests": self._requests}
        groups |= {
            f"stage {name}": list(spans.values()) for name, spans in self._stage_spans.items()
        }
        pids = {stage: pid for pid, stage in enumerate(self._stage_spans, 2)}
        tracks: dict[int, tuple[int, int]] = {}  # by the id of a span
        for pid, (name, spans) in enumerate(groups.items(), 1):
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            lanes = set()
            for lane, span in self._in_lanes(spans):
                lanes.add(lane)
                tracks[id(span)] = pid, _tid(pid, _FIRST_LANE + lane)
                yield from self._slices(span, tracks[id(span)])
            for lane in lanes:
                yield _track(pid, _FIRST_LANE + lane, f"lane {lane}")

        for stage, replica in {each[:2] for each in self._steps}:
            yield _track(pids[stage], replica, f"replica {replica}")
        for stage, replica, step in self._steps:
            by_id, track = self._stage_spans[stage], (pids[stage], _tid(pids[stage], replica))
            requests = [by_id[id].request for id in step.ids if id in by_id]
            name = f"batch of {len(step.ids)}"
            yield self._slice(name, "step", step.began, step.ended, track, requests=requests)

        pairs = ((a, b) for spans in groups.values() for b in spans for a in b.after)
        for number, (source, target) in enumerate(pairs):
            # An arrow starts and ends at a slice, which is named by a time inside it.
            for phase, span in (("s", source), ("f", target)):
                pid, tid = tracks[id(span)]
                ts = self._microseconds(span.began)
                if span is source and span.after:
                    ts = max(ts, self._microseconds(self._end(span)) - 1)
                arrow = {"name": "hand-off", "cat": "hand-off", "id": number, "bp": "e"}
                yield arrow | {"ph": phase, "ts": ts, "pid": pid, "tid": tid}

    def _in_lanes(self, spans: list[Span]) -> Iterator[tuple[int, Span]]:
        """Assign the spans to as few lanes as there were spans at once."""
        busy: list[tuple[float, int]] = []
        free: list[int] = []
        for span in sorted(spans, key=lambda span: span.began):
            while busy and busy[0][0] + 2e-6 < span.began:
                heapq.heappush(free, heapq.heappop(busy)[1])
            lane = heapq.heappop(free) if free else len(busy)
            heapq.heappush(busy, (self._end(span), lane))
            yield lane, span

    def _slices(self, span: Span, track: tuple[int, int]) -> Iterator[Event]:
        end, kind = self._end(span), "stage" if span.after else "request"
        yield self._slice(span.request, kind, span.began, end, track, outcome=span.outcome)
        if kind == "stage":
            first, last = min(span.first_step or end, end), min(span.last_step, end)
            yield self._slice("queued", "phase", span.began, first, track)
            if span.steps:
                last = last if span.outcome == "done" else end
                yield self._slice("running", "phase", first, last, track, steps=span.steps)
            if span.steps and span.outcome == "done":
                yield self._slice("hand-off", "phase", last, end, track)

    def _slice(
        self, name: str, kind: str, began: float, ended: float, track: tuple[int, int], **args: Any
    ) -> Event:
        ts, end = self._microseconds(began), self._microseconds(ended)
        event = {"ph": "X", "name": name, "cat": kind, "ts": ts, "dur": end - ts}
        return event | {"pid": track[0], "tid": track[1], "args": args}

    def _end(self, span: Span) -> float:
        return min(span.ended or self._now, self._now)

    def _microseconds(self, moment: float) -> int:
        """Round to whole microseconds, so that adjacent slices cannot overlap by rounding."""
        return round((moment - self._began) * 1e6)


class RequestTrace:
    """One request's spans in a timeline."""

    def __init__(self, timeline: Timeline, id: str, began: float) -> None:
        self.span = Span(id, began)
        self._timeline = timeline
        self._latest: dict[str, Span] = {}  # by stage
        timeline.add_request(self.span)

    def add(self, stage: str, id: int, began: float, before: Iterable[str]) -> Span:
        """Begin the span of a stage request that follows the stages `before`."""
        after = [self._latest[name] for name in before if name in self._latest] or [self.span]
        span = self._latest[stage] = self.add_after(stage, id, began, after)
        return span

    def add_after(self, stage: str, id: int, began: float, after: list[Span]) -> Span:
        span = Span(self.span.request, began, after=after)
        self._timeline.add_stage_request(stage, id, span)
        return span


_FIRST_LANE = 1000  # above any replica's index


def _tid(pid: int, track: int) -> int:
    """Return a thread id that is unique across processes, as Perfetto assumes."""
    return pid * 10_000_000 + track


def _track(pid: int, track: int, name: str) -> Event:
    tid = _tid(pid, track)
    return {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
