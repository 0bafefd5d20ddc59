"""Finds out whether a pipeline's requests can share steps, by trying it.

Two short runs that differ as much as possible are made alone (solo), and then again side by side.
The stage gets the fastest mode in which both give their solo results.
"""

import logging
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image, ImageOps

from ...model.tolerance import media_agrees
from ...nested import map_leaves
from .. import padding
from ..merge import Call, SharedModel
from ..pipeline import Pipeline, extras, is_guidance, media
from ..run import Run, advance_together, first_calls
from ..verify import verify_merge

log = logging.getLogger(__name__)

TRIAL_STEPS = 3
_OTHER_PROMPT = "noon desert sky"


class Verdict(NamedTuple):
    """The mode that a stage runs in, and the reason that `health()` shows for it."""

    mode: Literal["merged", "interleaved", "exclusive"]
    reason: str
    rows: float = math.inf  # The most rows in one step.
    calls: tuple[Call, ...] = ()  # One call to each denoiser whose forwards merged.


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
    """Compare overlapping runs with solo runs. `first` is the example's solo run at seed 0."""
    if first.changed_the_model:
        return Verdict("exclusive", "its call swaps the shared model's attention processors")
    if pipeline.count_argument:  # A second batch size tells per-row arguments from shared ones.
        with suppress(Exception):  # The comparison below still guards the result.
            undecoded = {"output_type": "latent"} if "output_type" in example else {}
            solo(pipeline, example | undecoded | {pipeline.count_argument: 2})
    calls = first_calls(pipeline, example)
    for call in calls:
        _try_padding(call)
    if pipeline.scopes:  # A step cache now pads a solo run too, so the reference has changed.
        first = solo(pipeline, example)
    for second in _unlike_runs(pipeline, example):
        # The most unlike request is the best test, but its calls may never have the same key.
        merges = _overlap([first, second], merge=True, head_start=True)
        refused = any(call.model.refused for call in calls)
        if merges != {} or refused:
            break
    if merges:
        return Verdict("merged", "merged runs equal solo runs", calls=tuple(merges.values()))
    if merges is None and _overlap([first, second], merge=False, head_start=True) is None:
        return Verdict("exclusive", "overlapping runs differ from solo runs")
    if merges is None or refused:
        return Verdict("interleaved", "merged runs differ from solo runs")
    return Verdict("interleaved", "two runs' forwards never had the same batch key")


def try_auxiliaries(pipeline: Pipeline, example: Any, models: list[SharedModel]) -> list[Call]:
    """Return a call to each of these encoders and decoders that two runs can share unharmed."""
    try:
        second = solo(pipeline, example | _reworded(example), 1)
    except Exception:
        second = solo(pipeline, example, 1)
    references = [solo(pipeline, example), second]
    for model in models:
        model.parks = True
    try:
        solo(pipeline, example)  # This shows which of their arguments and outputs are per-row.
        merges = _overlap(references, merge=True, head_start=False) or {}
        return [call for model, call in merges.items() if model in models]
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
        verify_merge([model.describe((), call.arguments), model.describe((), other)])
    except Exception:  # A mismatch, or an attention backend that takes no mask, for example.
        model.ragged = False
    model.steady = steady


def _unlike_runs(pipeline: Pipeline, example: dict[str, Any]) -> Iterator[Run]:
    """Yield solo runs at another seed, from the least like the example to the example itself."""
    numbers = {
        name: value + 1 if is_guidance(name) else math.ceil(value * 4 / 3)
        for name, value in (pipeline.defaults | example).items()
        if isinstance(value, int | float)
        and ((is_guidance(name) and value > 1) or name.endswith("num_inference_steps"))
    }
    unlike = map_leaves({k: v for k, v in example.items() if "mask" not in k}, _mirrored) | numbers
    variants = [unlike, numbers]
    if isinstance(example.get("prompt"), str):
        variants = [unlike | {"prompt": _OTHER_PROMPT}, unlike | _reworded(example), numbers]
    keys = None
    for changes in filter(None, variants):
        try:
            # After one whole comparison, another is worth its time only if the calls can merge.
            if keys is not None and not keys & _first_keys(pipeline, example | changes):
                continue
            run = solo(pipeline, example | changes, 1)
        except Exception:  # Some pipelines take only one step count, or only a prompt in JSON.
            log.debug("the pipeline refuses a variant of the example", exc_info=True)
        else:
            yield run
            keys = _first_keys(pipeline, example)
    yield solo(pipeline, example, 1)


def _first_keys(pipeline: Pipeline, arguments: dict[str, Any]) -> set[Hashable]:
    return {call.key for call in first_calls(pipeline, arguments)} - {None}


def _mirrored(value: Any) -> Any:
    """Return another picture or embedding of the same size, and any other value as it is."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1:
        return value.flip(-1)
    return ImageOps.mirror(value) if isinstance(value, Image.Image) else value


def _reworded(example: dict[str, Any]) -> dict[str, Any]:
    """Return another prompt of the same length, if the example has a prompt."""
    prompt = example.get("prompt")
    return {"prompt": " ".join(reversed(prompt.split()))} if isinstance(prompt, str) else {}


def _overlap(solos: list[Run], *, merge: bool, head_start: bool) -> dict[SharedModel, Call] | None:
    """Repeat two solo runs side by side; with `head_start`, at different steps.

    Returns a call to each model whose forwards merged, or None if either run failed or gave another
    result."""
    runs = a, b = [Run(each.pipeline, each.arguments, each.seed) for each in solos]
    merges: dict[SharedModel, Call] = {}
    try:
        a.advance()
        if head_start and not a.over:
            a.advance()
        b.advance()
        while live := [run for run in runs if not run.over]:
            if merge and a.call and b.call and a.call.key is not None and a.call.key == b.call.key:
                merges.setdefault(a.call.model, a.call)
                advance_together(runs)
            else:
                min(live, key=_position).advance()
    except Exception:
        log.debug("overlapping runs raised", exc_info=True)
        return None
    finally:
        for run in runs:
            run.cancel()
    if not all(map(_same, runs, solos)):
        return None
    return {d: call for d, call in merges.items() if call.kind in d.checked.keys() - d.refused}


def _position(run: Run) -> tuple[int, bool]:
    """Order runs by progress. At an encoder is before the denoiser, and at the decoder after it."""
    return run.forwards, bool(run.call and run.call.model.part == "decoder")


def _same(run: Run, reference: Run) -> bool:
    """Return whether `run` has succeeded, with the result of the solo run `reference`."""
    pipeline = run.pipeline
    dtypes = {getattr(module, "dtype", torch.float32) for module in pipeline.modules}
    exact = dtypes == {torch.float32} and pipeline.device.type == "cpu"
    repeat = None if exact else lambda: _made(solo(pipeline, run.arguments, run.seed))
    return not run.failure and media_agrees(_made(run), _made(reference), repeat)


def _made(run: Run) -> dict[str, Any]:
    return media(run.result) or extras(run.result)
