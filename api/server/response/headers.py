"""Builds the headers that report on a call: its id, its stages' times and its warnings."""

import json
import re
from collections.abc import Iterable
from functools import cache
from urllib.parse import quote

from ...orchestrator.observe.timings import ObservedRequest

_USABLE_ID = re.compile(r"[!-~]{1,200}")
# Proxies refuse a response whose headers take over 4 KiB.
_MAX_TIMINGS_BYTES, _MAX_WARNINGS_BYTES = 2000, 1000
_quoted = cache(quote)  # Only the names of stages pass through it.


def usable_id(given: str | None) -> str | None:
    """Return the caller's `x-request-id` if it is safe to repeat in a header and in a log."""
    return given if given and _USABLE_ID.fullmatch(given) else None


def server_timing(runs: Iterable[ObservedRequest]) -> bytes:
    """List each finished stage's queue and run time, the longest if several requests had it.

    A stream's headers leave while its stage runs, so that stage has the time to its first chunk."""
    longest: dict[tuple[str, str], float] = {}
    for run in runs:
        for stage, timing in run.stats.items():
            if run.has_run(stage):
                times = [("queue", timing.queue_s), ("run", timing.run_s)]
            else:
                times = [("first", timing.first_s - timing.began_s)] if timing.first_s else []
            for part, seconds in times:
                if seconds > longest.get((stage, part), -1):
                    longest[stage, part] = seconds
    text = ", ".join(
        [f"{_quoted(stage)}.{part};dur={s * 1000:.2f}" for (stage, part), s in longest.items()]
    )
    if len(text) > _MAX_TIMINGS_BYTES:
        text = text[:_MAX_TIMINGS_BYTES].rpartition(", ")[0]
    return text.encode()


def warnings_header(warnings: list[str]) -> bytes:
    """Encode as many warnings as fit, as a JSON list in ASCII."""
    kept = [warning[:300] for warning in warnings[:16]]
    while len(text := json.dumps(kept).replace("\x7f", "")) > _MAX_WARNINGS_BYTES:
        kept.pop()
    return text.encode()
