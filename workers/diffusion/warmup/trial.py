"""Finds out whether a pipeline's requests can share steps, by trying it.

Two short runs that differ as much as possible are made alone (solo), and then again side by side.
The stage gets the fastest mode in which both give their solo results.
"""

import logging
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...model.tolerance import media_agrees
from ...runtime.device.memory import free_cached_memory, is_out_of_memory
from .. import padding
from ..merge import Call, SharedModel
from ..pipeline import Pipeline, extras, media
from ..run import Run, advance_together, first_calls, rolled_back
from ..verify import find_layout, verify_merge
from .variants import reworded, variants
from .verdict import Verdict, unequal

log = logging.getLogger(__name__)

TRIAL_STEPS = 3


@dataclass
class _Overlap:
    """What happened when two runs were made side by side."""

    merged: dict[SharedModel, Call] = field(default_factory=dict)  # A call to each such model.
    apart: set[str] = field(default_factory=set)  # What kept calls to one model from merging.
    equal: bool = False  # Whether both gave their solo results.


def solo(pipeline: Pipeline, arguments: dict[str, Any], seed: int = 0) -> Run:
    """Make a whole run with no other under way, and return it."""
    return Run(pipeline, arguments, seed).finish()


def shortened(pipeline: Pipeline, example: dict[str, Any]) -> tuple[dict[str, Any], Run]:
    """Return the example, cut to a few steps if it still runs then, and its solo run."""
    short = pipeline.with_few_steps(example, TRIAL_STEPS)
    if (pipeline.defaults | example).get("output_type") == "pil":
        short = short | {"output_type": "np"}  # 8 bits would hide small differences.
    if short is not example:
        with suppress(Exception):  # The example's own error is the one to report.
            return short, solo(pipeline, short)
    return example, solo(pipeline, example)


def choose_mode(pipeline: Pipeline, example: dict[str, Any], first: Run) -> Verdict:
    """Compare overlapping runs with solo runs. `first` is the example's solo run at seed 0.

    An error says nothing of whether merging is right, so the trial then has a second attempt."""
    for _ in range(2):
        try:
            return _compare(pipeline, example, first)
        except Exception as error:
            log.info("the trial raised", exc_info=True)
            raised = f"raised {textwrap.shorten(repr(error), 300)}"
            problem = f"the trial {'ran out of memory' if is_out_of_memory(error) else raised}"
        free_cached_memory()
    with suppress(Exception):
        if _overlap([first, solo(pipeline, example, 1)], merge=False).equal:
            return Verdict("interleaved", problem, final=False)
    return Verdict("exclusive", problem, final=False)


def _compare(pipeline: Pipeline, example: dict[str, Any], first: Run) -> Verdict:
    denoisers = [model for model in pipeline.shared if model.part == "denoiser"]
    for model in denoisers:
        model.forget()
    if not (calls := first_calls(pipeline, example)):
        return Verdict("interleaved", "its forwards run under autocast or with gradients")
    for call in filter(None, [find_layout(call, rolled_back) for call in calls]):
        _try_padding(call)
    if any(model.steady for model in denoisers):  # A step cache now pads a solo run too.
        first = solo(pipeline, example)

    # The most unlike request is the best test, but its calls may never have the same key.
    apart: set[str] = set()
    overlap, solos, varied = _Overlap(), [first], False
    for changes, changes_inputs in variants(pipeline, example):
        try:
            # After one whole comparison, another is worth its time only if the calls can merge.
            if len(solos) > 1 and changes and not _can_merge(pipeline, example, changes, apart):
                continue
            solos = [first, solo(pipeline, example | changes, 1)]
        except Exception as error:
            if is_out_of_memory(error) or not changes:
                raise
            # Some pipelines take only one step count, or only a prompt in JSON.
            log.debug("the pipeline refuses a variant of the example", exc_info=True)
            continue
        overlap, varied = _overlap(solos, merge=True), changes_inputs
        if overlap.merged or not overlap.equal or any(model.refused for model in denoisers):
            break
        apart |= overlap.apart

    if overlap.equal:
        return Verdict.of(tuple(overlap.merged.values()), apart, varied=varied)
    if _overlap(solos, merge=False).equal:
        return Verdict("interleaved", "merged runs differ from solo runs by more than rounding")
    return Verdict("exclusive", "overlapping runs differ from solo runs")


def try_auxiliaries(pipeline: Pipeline, example: Any, models: list[SharedModel]) -> list[Call]:
    """Return a call to each of these encoders and decoders that two runs can share unharmed."""
    try:
        second = solo(pipeline, example | reworded(example), 1)
    except Exception:
        second = solo(pipeline, example, 1)
    references = [solo(pipeline, example), second]
    for model in models:
        model.parks = True
    try:
        overlap = _overlap(references, merge=True, head_start=False)
        return [c for model, c in overlap.merged.items() if model in models and overlap.equal]
    except Exception:
        log.info("the encoders and decoders will not merge, as their trial raised", exc_info=True)
        return []
    finally:
        for model in models:
            model.parks = False


def _try_padding(call: Call) -> None:
    """Let a denoiser merge texts of different lengths, if that changes neither text's output."""
    model, steady = call.model, call.model.steady
    other = padding.with_another_text(call.arguments, call.rows, model.names[0])
    if other is None:
        return
    model.ragged, model.steady = True, False
    try:
        calls = [replace(call), replace(call, arguments=other)]
        verify_merge([*map(model.describe, calls)], rolled_back)
    except Exception as error:  # A mismatch, or an attention backend that takes no mask.
        model.ragged = False
        if is_out_of_memory(error):
            raise
    finally:
        model.steady = steady


def _can_merge(pipeline: Pipeline, example: Any, changes: Any, apart: set[str]) -> bool:
    """Return whether a variant's first calls can merge with the example's. Adds to `apart`."""
    calls = (first_calls(pipeline, each) for each in (example, example | changes))
    pairs = list(zip(*calls, strict=False))
    if any(one.key is not None and one.key == other.key for one, other in pairs):
        return True
    apart.update(text for pair in pairs for text in unequal(*pair))
    return False


def _overlap(solos: list[Run], *, merge: bool, head_start: bool = True) -> _Overlap:
    """Repeat two solo runs side by side; with `head_start`, at different steps."""
    runs = a, b = [Run(each.pipeline, each.arguments, each.seed) for each in solos]
    result = _Overlap()
    try:
        a.advance()
        if head_start and solos[0].forwards > len(a.pipeline.denoisers):
            a.advance()
        b.advance()
        while live := [run for run in runs if not run.over]:
            if merge and a.call and b.call and a.call.model is b.call.model:
                if a.call.key is not None and a.call.key == b.call.key:
                    call, model = a.call, a.call.model
                    advance_together(runs)
                    if call.layout is model.layout and call.kind in model.checked:
                        result.merged.setdefault(model, call)
                    continue
                result.apart.update(unequal(a.call, b.call))
            min(live, key=_position).advance()
    finally:
        for run in runs:
            run.cancel()
    for run in runs:
        if run.failure:
            raise run.failure
    result.merged = {m: c for m, c in result.merged.items() if c.kind not in m.refused}
    result.equal = all(map(_same, runs, solos))
    return result


def _position(run: Run) -> tuple[int, bool]:
    """Order runs by progress. At an encoder is before the denoiser, and at the decoder after it."""
    return run.forwards, bool(run.call and run.call.model.part == "decoder")


def _same(run: Run, reference: Run) -> bool:
    """Return whether `run` has the result of the solo run `reference`."""
    pipeline = run.pipeline
    dtypes = {getattr(module, "dtype", torch.float32) for module in pipeline.modules}
    exact = dtypes == {torch.float32} and pipeline.device.type == "cpu"
    repeat = None if exact else lambda: _made(solo(pipeline, run.arguments, run.seed))
    return media_agrees(_made(run), _made(reference), repeat)


def _made(run: Run) -> dict[str, Any]:
    return media(run.result) or extras(run.result)
