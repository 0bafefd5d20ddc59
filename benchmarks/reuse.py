"""Times what the result cache saves on a hit, and what it costs on a miss."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from omnistage import Request, SyncOrchestrator
from omnistage.orchestrator.config.loading import Source, read_source
from training.sentences import SENTENCES

from .race import all_at_once, race, same_pictures

NO_OP = {"type": "function", "call": f"{Path(__file__).with_name('call_steps.py')}:identity"}
NO_OP_REQUESTS = 500


def run(repeats: int, device: str) -> None:
    quickstart = read_source("quickstart")
    for name in ("writer", "painter"):
        quickstart.data["stages"][name]["device"] = device
    no_op = read_source({"stages": {"f": NO_OP | {"reuse": True}}})
    _race("16 quick-start requests", quickstart, _pictures, same_pictures, repeats)
    _race(f"{NO_OP_REQUESTS} no-op requests in turn", no_op, _numbers, list.__eq__, repeats)


def _race(work: str, source: Source, ask: Any, same: Any, repeats: int) -> None:
    """A new salt makes every request a miss. The run without a cache gets one too, since a salt
    also keeps a text stage from reusing the last round's prefixes."""
    with tempfile.TemporaryDirectory() as folder:
        cached = Source(source.data | {"result_cache": folder}, source.origin, source.folder)
        with SyncOrchestrator(source) as plain, SyncOrchestrator(cached) as omni:
            contenders = {
                "no cache": partial(ask, plain, "round {}"),
                "every output a miss": partial(ask, omni, "round {}"),
                "every output a hit": partial(ask, omni, "one salt"),
            }
            race(work, {**contenders}, same, repeats)


def _pictures(omni: SyncOrchestrator, salt: str, round: int) -> list[Any]:
    requests = [
        Request(sentence, seed, cache_salt=salt.format(round))
        for seed, (sentence, _, _) in enumerate(SENTENCES[:16])
    ]
    return [result["painter"].images[0] for result in all_at_once(omni, requests)]


def _numbers(omni: SyncOrchestrator, salt: str, round: int) -> list[int]:
    ask = partial(omni.generate, cache_salt=salt.format(round))
    return [ask({"value": number})["f"].value for number in range(NO_OP_REQUESTS)]
