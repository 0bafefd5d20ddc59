"""Builds the headers that report on a call: its id, its stages' times and its warnings."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

from ...orchestrator.observe.timings import ObservedRequest

_USABLE_ID = re.compile(r"[!-~]{1,200}")
# Proxies refuse a response whose headers take over 4 KiB.
_MAX_TIMINGS_BYTES, _MAX_WARNINGS_BYTES = 2000, 1000


def usable_id(given: str | None) -> str | None:
    """Return the caller's `x-request-id` if it is safe to repeat in a header and in a log."""
    return given if given and _USABLE_ID.fullmatch(given) else None


def server_timing(runs: Iterable[ObservedRequest]) -> bytes:
    """List each finished stage's queue and run time, the longest if several requests had it.

    A stream's headers leave while its stage runs, so that stage has the time to its first chunk."""
    longest: dict[str, float] = {}
    for run in runs:
        for stage, timing in run.stats.items():
            if run.has_run(stage):
                times = {f"{stage}.queue": timing.queue_s, f"{stage}.run": timing.run_s}
            elif timing.first_s is not None:
                times = {f"{stage}.first": timing.first_s - timing.began_s}
            else:
                continue
            for name, seconds in times.items():
                longest[name] = max(seconds, longest.get(name, 0))
    text = ", ".join(
        [f"{quote(name)};dur={seconds * 1000:.2f}" for name, seconds in longest.items()]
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
