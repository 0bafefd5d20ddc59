"""Finds out, by trying it, how far a pipeline's requests can share their steps."""

import math
import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..memory import is_out_of_memory
from .pipeline import Pipeline, media
from .run import Run, advance_together

Mode = Literal["merged", "interleaved", "exclusive"]
TRIAL_STEPS = 3
SLOWEST_STEP_S = 0.5  # beyond this, more rows only delay joins and aborts


class Verdict(NamedTuple):
    mode: Mode
    reason: str


def solo(pipeline: Pipeline, arguments: dict[str, Any], seed: int = 0) -> Run:
    run = Run(pipeline, arguments, seed)
    run.exclusive = True
    while not run.over:
        run.advance()
    if run.failure:
        raise run.failure
    return run


def shortened(pipeline: Pipeline, example: dict[str, Any]) -> tuple[dict[str, Any], Run]:
    """The example with few steps if it runs so, and that run. Raises if it does not run at all."""
    if "num_inference_steps" in pipeline.signature.names:
        # An image-to-image pipeline takes only this fraction of its steps.
        strength = example.get("strength", pipeline.defaults.get("strength")) or 1
        short = example | {"num_inference_steps": math.ceil(TRIAL_STEPS / strength)}
        with suppress(Exception):  # the example's own error is the one to report
            return short, solo(pipeline, short)
    return example, solo(pipeline, example)


def choose_mode(pipeline: Pipeline, example: dict[str, Any], first: Run) -> Verdict:
    """Compares whole overlapping runs with solo runs. `first` is the example's, at seed 0."""
    if first.changed_the_model:
        return Verdict("exclusive", "its call swaps the shared model's attention processors")
    if pipeline.count_argument:  # a second batch size tells per-row arguments from shared ones
        with suppress(Exception):  # the comparison below still guards the result
            solo(pipeline, example | {pipeline.count_argument: 2})
    others = [example]
    if isinstance(prompt := example.get("prompt"), str):
        others.insert(0, example | {"prompt": " ".join(reversed(prompt.split()))})

    def overlap(merge: bool) -> tuple[bool, int]:
        runs = [Run(pipeline, example, 0), Run(pipeline, other, 1)]
        try:
            merges = _overlap(runs, merge)
            exact = all(module.dtype == torch.float32 for module in pipeline.modules)
            return _same(runs[0], first, exact) and _same(runs[1], second, exact), merges
        except Exception:
            return False, 1
        finally:
            for run in runs:
                run.cancel()

    for other in others:  # another prompt is the better test, but may have another length
        second = solo(pipeline, other, 1)
        same, merges = overlap(merge=True)
        if merges:
            break
    if same and merges:
        return Verdict("merged", "merged runs equal solo runs")
    if same:
        return Verdict("interleaved", "two runs' forwards never had the same batch key")
    if overlap(merge=False)[0]:
        return Verdict("interleaved", "merged runs differ from solo runs")
    return Verdict("exclusive", "overlapping runs differ from solo runs")


def _overlap(runs: list[Run], merge: bool) -> int:
    """The second run joins one forward late. Returns how many forwards merged."""
    a, b = runs
    a.advance()
    if not a.over:
        a.advance()
    b.advance()
    merges = 0
    while live := [run for run in runs if not run.over]:
        if merge and a.call and b.call and a.call.key is not None and a.call.key == b.call.key:
            advance_together(runs)
            merges += 1
        else:
            min(live, key=lambda run: run.forwards).advance()
    return merges


def _same(run: Run, reference: Run, exact: bool) -> bool:
    if run.failure:
        return False
    got, expected = (_values(list(media(r.result).values())) for r in (run, reference))
    difference = np.abs(got - expected) / max(1.0, np.abs(expected).max())
    return bool(difference.max() <= 1.5 / 255 if exact else difference.mean() <= 0.02)


def _values(value: Any) -> Any:
    if isinstance(value, list):
        return np.concatenate([_values(part) for part in value])
    if isinstance(value, Image.Image):
        return np.asarray(value).ravel() / 255
    return torch.as_tensor(value).float().cpu().numpy().ravel()


def measure_rows(pipeline: Pipeline, example: dict[str, Any], most_requests: int) -> int:
    """The fewest rows that come within a tenth of the lowest cost per row: more would add latency
    and no throughput. At least two requests' worth."""
    run = Run(pipeline, example, 0)
    run.advance()
    call = run.call
    assert call is not None
    costs: dict[int, float] = {}
    requests = 2
    try:
        while True:
            times: list[float] = []
            while len(times) < 4 and sum(times) < SLOWEST_STEP_S:
                began = time.perf_counter()
                call.denoiser.merged([call] * requests)
                if pipeline.device.type != "cpu":
                    torch.accelerator.synchronize()
                times.append(time.perf_counter() - began)
            costs[requests] = min(times) / requests
            flat = costs[requests] > 0.9 * costs.get(requests // 4, math.inf)
            if flat or requests >= most_requests or 2 * min(times) > SLOWEST_STEP_S:
                break
            requests *= 2
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        run.cancel()
    enough = [count for count, cost in costs.items() if cost <= 1.1 * min(costs.values())]
    return call.rows * min(enough, default=1)
