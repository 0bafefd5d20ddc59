"""Finds out, by trying it, how far a pipeline's requests can share their steps."""

import logging
import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from .merge import Call, Denoiser, Digests
from .pipeline import Pipeline, extras, media
from .run import Run, advance_together

log = logging.getLogger(__name__)

Mode = Literal["merged", "interleaved", "exclusive"]
TRIAL_STEPS = 3


class Verdict(NamedTuple):
    mode: Mode
    reason: str
    rows: float = math.inf  # in a step


def solo(pipeline: Pipeline, arguments: dict[str, Any], seed: int = 0) -> Run:
    run = Run(pipeline, arguments, seed)
    run.finish()
    return run


def shortened(pipeline: Pipeline, example: dict[str, Any]) -> tuple[dict[str, Any], Run]:
    """The example with few steps if it runs so, and that run. Raises if it does not run at all."""
    if (short := pipeline.with_few_steps(example, TRIAL_STEPS)) is not example:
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
    try_padding(pipeline, example)
    if pipeline.scopes:  # a cache pads a lone run too
        first = solo(pipeline, example)
    others = [_reworded(example), example]

    def overlap(merge: bool) -> tuple[bool, int]:
        runs = [Run(pipeline, example, 0), Run(pipeline, other, 1)]
        try:
            merges = _overlap(runs, merge)
            exact = is_exact(pipeline)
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


def _reworded(example: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(prompt := example.get("prompt"), str):
        return example
    return example | {"prompt": " ".join(reversed(prompt.split()))}


def try_coders(pipeline: Pipeline, example: dict[str, Any], coders: list[Denoiser]) -> list[Call]:
    """A call to each of these encoders and decoders, if two runs can share them all unharmed."""
    pair = [(example, 0), (_reworded(example), 1)]
    references = [solo(pipeline, *each) for each in pair]
    runs = [Run(pipeline, *each) for each in pair]
    calls: dict[Denoiser, Call] = {}
    for coder in coders:
        coder.parks = True
    try:
        solo(pipeline, example)  # shows which of their arguments and outputs are per row
        while live := [run for run in runs if not run.over]:
            if call := _mergeable(runs):
                advance_together(runs)
                calls.setdefault(call.denoiser, call)
            else:
                for run in live:
                    run.advance()
        if all(_same(*each, is_exact(pipeline)) for each in zip(runs, references, strict=True)):
            return [call for coder, call in calls.items() if coder in coders]
    except Exception:
        log.debug("encoders and decoders stay apart", exc_info=True)
    finally:
        for run in runs:
            run.cancel()
        for coder in coders:
            coder.parks = False
    return []


def _overlap(runs: list[Run], merge: bool) -> int:
    """The second run joins one forward late. Returns how many forwards merged."""
    a, b = runs
    a.advance()
    if not a.over:
        a.advance()
    b.advance()
    merges = 0
    while live := [run for run in runs if not run.over]:
        if merge and _mergeable(runs):
            advance_together(runs)
            merges += 1
        else:
            min(live, key=lambda run: run.forwards).advance()
    return merges


def _mergeable(runs: list[Run]) -> Call | None:
    """The first run's parked call, if the second's can merge with it."""
    a, b = (run.call for run in runs)
    return a if a and b and a.key is not None and a.key == b.key else None


def is_exact(pipeline: Pipeline) -> bool:
    """Whether merging should change no more than the last digits of a float32."""
    dtypes = {getattr(module, "dtype", torch.float32) for module in pipeline.modules}
    return dtypes == {torch.float32} and pipeline.device.type == "cpu"  # a GPU may use TF32


def _same(run: Run, reference: Run, exact: bool) -> bool:
    if run.failure:
        return False
    got, expected = (_values(media(r.result) or extras(r.result)) for r in (run, reference))
    difference = np.abs(got - expected) / max(1.0, np.abs(expected).max())
    return bool(difference.max() <= 1.5 / 255 if exact else difference.mean() <= 0.02)


def _values(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.empty(0), *map(_values, parts)])
    if isinstance(value, Image.Image):
        return np.asarray(value).ravel() / 255
    if isinstance(value, torch.Tensor | np.ndarray):
        return torch.as_tensor(value).float().cpu().numpy().ravel()
    return np.empty(0)


def try_padding(pipeline: Pipeline, example: dict[str, Any]) -> None:
    """Lets each denoiser merge texts of different lengths, if that changes neither's output."""
    for call in first_calls(pipeline, example):
        denoiser, steady = call.denoiser, call.denoiser.steady
        denoiser.ragged, denoiser.steady = True, False
        try:
            pair = [denoiser.describe((), call.arguments, Digests())]
            pair += filter(None, [denoiser.with_another_text(call)])
            denoiser.ragged = len(pair) == 2 and all(
                is_close(got, denoiser.forward(**each.arguments), is_exact(pipeline))
                for each, got in zip(pair, denoiser.merged(pair), strict=True)
            )
        except Exception:  # an attention backend that takes no mask, say
            denoiser.ragged = False
        denoiser.steady = steady


def is_close(got: Any, expected: Any, exact: bool) -> bool:
    """Of two forwards' outputs."""
    got, expected = _values(got), _values(expected)
    error = np.abs(got - expected).mean() / np.abs(expected).mean()
    return bool(error <= (1e-4 if exact else 0.03))


def first_calls(pipeline: Pipeline, example: dict[str, Any]) -> list[Call]:
    """Of each denoiser that the example uses."""
    calls: dict[Denoiser, Call] = {}
    run = Run(pipeline, example, 0)
    run.exclusive = run.parks = True
    while not run.over and len(calls) < len(pipeline.denoisers):
        run.advance()
        if run.call:
            calls.setdefault(run.call.denoiser, run.call)
    run.cancel()
    return list(calls.values())
