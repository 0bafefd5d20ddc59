"""Times contenders in turn on the same work, and checks that their outputs are equal."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import numpy as np
import psutil

from omnistage import OmniError, Request, Result, SyncOrchestrator

HEADING = "| Work | Run by | Median s | Speed-up (range) | Other CPU use |\n|---|---|---|---|---|"


def race(
    work: str,
    contenders: dict[str, Callable[[int], Any]],
    same: Callable[[Any, Any], bool],
    repeats: int,
    measure: Callable[[Any], float] | None = None,
) -> dict[str, list[Any]]:
    """Time each contender, print a table row for it, and return all the outputs by name.

    A contender is a function of the round's number, and round 0 is an untimed warm-up. The first
    contender is the baseline, with whose output `same` compares the others'. `measure` reads
    seconds from an output, in place of its wall time.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    foreign, wall = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    kept: dict[str, list[Any]] = {name: [] for name in names}
    for round in range(repeats + 1):
        outputs = {}
        for name in names[round % len(names) :] + names[: round % len(names)]:
            time.sleep(0.2)  # the last contender's OpenMP threads stop spinning
            _wait_for_standbys()
            before, began = _foreign_cpu_s(), time.perf_counter()
            outputs[name] = contenders[name](round)
            if round:
                wall[name] += (took := time.perf_counter() - began)
                seconds[name].append(measure(outputs[name]) if measure else took)
                kept[name].append(outputs[name])
                foreign[name] += _foreign_cpu_s() - before
        for name in names[1:]:
            if not same(outputs[names[0]], outputs[name]):
                raise SystemExit(f"{work}: the outputs of {name} differ from those of {names[0]}")
    for name in names:
        ratios = [peer / own for peer, own in zip(seconds[names[0]], seconds[name], strict=True)]
        bounds = f" ({min(ratios):.2f}-{max(ratios):.2f})" * (name != names[0])
        load = max(0, foreign[name] / wall[name])
        cells = (f"{median(seconds[name]):.3g}", f"{median(ratios):.2f}x{bounds}", f"{load:.0%}")
        print(f"| {work} | {name} | {' | '.join(cells)} |", flush=True)
    return kept


def _wait_for_standbys() -> None:
    """Let our standby processes finish their imports, which would slow whoever runs next."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            while "(standby)" in " ".join(child.cmdline()) and child.cpu_percent(0.05):
                pass


def _foreign_cpu_s() -> float:
    """Return the CPU time used so far by other processes than ours, and by the hypervisor."""
    machine, this = psutil.cpu_times(), psutil.Process()
    busy = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0.0)
    ours = (this, *this.children(recursive=True))
    return float(busy - sum(sum(each.cpu_times()[:4]) for each in ours))


def same_pictures(expected: Sequence[Any], got: Sequence[Any]) -> bool:
    """Return whether every pixel is within 1 of 255."""
    pairs = zip(expected, got, strict=True)
    return all(np.abs(np.asarray(a, int) - np.asarray(b, int)).max() <= 1 for a, b in pairs)


def all_at_once(omni: SyncOrchestrator, requests: Sequence[Request]) -> list[Result]:
    """Submit all the requests together, and return their results in order."""
    results = {}
    with omni.generate_many(requests, concurrency=len(requests)) as outcomes:
        for index, outcome in outcomes:
            if isinstance(outcome, OmniError):
                raise outcome
            results[index] = outcome
    return [results[index] for index in range(len(requests))]


def text_stage(model: str, device: str, dtype: str, **options: Any) -> SyncOrchestrator:
    """Serve a model as the stage `w`. It reuses no prefix, so each round does all of its work."""
    stage = {"type": "text", "model": model, "device": device, "dtype": dtype}
    return SyncOrchestrator({"stages": {"w": stage | {"prefix_reuse": False} | options}})


def served_answers(omni: SyncOrchestrator, work: list[tuple[list[int], int]]) -> list[list[int]]:
    """Ask the text stage `w` for each prompt's number of tokens, all at once."""
    requests = [Request({"prompt": p}, params={"w": {"max_tokens": n}}) for p, n in work]
    return [result["w"].token_ids for result in all_at_once(omni, requests)]
