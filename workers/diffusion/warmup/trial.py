"""Finds out, by trying it, how far a pipeline's requests can share their steps."""

import logging
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from ...model.tolerance import agrees
from ..merge import Call, Denoiser, Digests
from ..pipeline import Pipeline, extras, is_guidance, media
from ..run import Run, advance_together
from ..run import first_calls as first_calls
from ..verify import matches_lone_forwards

log = logging.getLogger(__name__)

Mode = Literal["merged", "interleaved", "exclusive"]
TRIAL_STEPS = 3
# In float32 on a CPU, outputs must equal stock within 1/255. Rounding that has grown beyond this
# fraction of the peak in a few steps can pass that limit in a whole run.
_MOST_DRIFT = 1e-4
_OTHER_PROMPT = "noon desert sky"


class Verdict(NamedTuple):
    mode: Mode
    reason: str
    rows: float = math.inf  # in a step
    calls: tuple[Call, ...] = ()  # one of each denoiser whose forwards merged


def solo(pipeline: Pipeline, arguments: dict[str, Any], seed: int = 0) -> Run:
    run = Run(pipeline, arguments, seed)
    run.finish()
    return run


def shortened(pipeline: Pipeline, example: dict[str, Any]) -> tuple[dict[str, Any], Run]:
    """The example with few steps if it runs so, and that run. Raises if it does not run at all."""
    short = pipeline.with_few_steps(example, TRIAL_STEPS)
    if (pipeline.defaults | example).get("output_type") == "pil":
        short = short | {"output_type": "np"}  # 8 bits would hide small differences
    if short is not example:
        with suppress(Exception):  # the example's own error is the one to report
            return short, solo(pipeline, short)
    return example, solo(pipeline, example)


def choose_mode(pipeline: Pipeline, example: dict[str, Any], first: Run) -> Verdict:
    """Compares whole overlapping runs with solo runs. `first` is the example's, at seed 0."""
    if first.changed_the_model:
        return Verdict("exclusive", "its call swaps the shared model's attention processors")
    if pipeline.count_argument:  # a second batch size tells per-row arguments from shared ones
        with suppress(Exception):  # the comparison below still guards the result
            undecoded = {"output_type": "latent"} if "output_type" in example else {}
            solo(pipeline, example | undecoded | {pipeline.count_argument: 2})
    calls = first_calls(pipeline, example)
    for call in calls:
        _try_padding(call)
    if pipeline.scopes:  # a cache pads a lone run too
        first = solo(pipeline, example)
    for second in _unlike_runs(pipeline, example):
        # The most unlike request is the best test, but its calls may never have the same key.
        merges = _overlap([first, second], merge=True, head_start=True)
        refused = any(call.denoiser.refused for call in calls)
        if merges != {} or refused:
            break
    if merges:
        return Verdict("merged", "merged runs equal solo runs", calls=tuple(merges.values()))
    if merges is None and _overlap([first, second], merge=False, head_start=True) is None:
        return Verdict("exclusive", "overlapping runs differ from solo runs")
    if merges is None or refused:
        return Verdict("interleaved", "merged runs differ from solo runs")
    return Verdict("interleaved", "two runs' forwards never had the same batch key")


def _unlike_runs(pipeline: Pipeline, example: dict[str, Any]) -> Iterator[Run]:
    """Yields solo runs at another seed, from the least like the example to the example itself."""
    numbers = {
        name: value + 1 if is_guidance(name) else math.ceil(value * 4 / 3)
        for name, value in (pipeline.defaults | example).items()
        if isinstance(value, int | float)
        and ((is_guidance(name) and value > 1) or name.endswith("num_inference_steps"))
    }
    unlike = {name: _unlike(value) for name, value in example.items() if "mask" not in name}
    unlike |= numbers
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
        except Exception:  # some pipelines take only one step count, or only a prompt in JSON
            log.debug("the pipeline refuses a variant of the example", exc_info=True)
        else:
            yield run
            keys = _first_keys(pipeline, example)
    yield solo(pipeline, example, 1)


def _first_keys(pipeline: Pipeline, arguments: dict[str, Any]) -> set[Hashable]:
    return {call.key for call in first_calls(pipeline, arguments)} - {None}


def _unlike(value: Any) -> Any:
    """Another picture or embedding of the same size."""
    if isinstance(value, list):
        return [_unlike(each) for each in value]
    if isinstance(value, Image.Image):
        return ImageOps.mirror(value)
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1:
        return value.flip(-1)
    return value


def _reworded(example: dict[str, Any]) -> dict[str, Any]:
    """Another prompt of the same length."""
    prompt = example.get("prompt")
    return {"prompt": " ".join(reversed(prompt.split()))} if isinstance(prompt, str) else {}


def try_coders(pipeline: Pipeline, example: dict[str, Any], coders: list[Denoiser]) -> list[Call]:
    """A call to each of these encoders and decoders that two runs can share unharmed."""
    try:
        second = solo(pipeline, example | _reworded(example), 1)
    except Exception:
        second = solo(pipeline, example, 1)
    references = [solo(pipeline, example), second]
    for coder in coders:
        coder.parks = True
    try:
        solo(pipeline, example)  # shows which of their arguments and outputs are per row
        merges = _overlap(references, merge=True, head_start=False) or {}
        return [call for coder, call in merges.items() if coder in coders]
    finally:
        for coder in coders:
            coder.parks = False


def _overlap(
    references: list[Run], *, merge: bool, head_start: bool
) -> dict[Denoiser, Call] | None:
    """Repeats two solo runs side by side. Returns a call of each component whose forwards merged,
    or None if either run failed or gave another result."""
    runs = a, b = [Run(each.pipeline, each.arguments, each.seed) for each in references]
    merges: dict[Denoiser, Call] = {}
    try:
        a.advance()
        if head_start and not a.over:
            a.advance()
        b.advance()
        while live := [run for run in runs if not run.over]:
            if merge and a.call and b.call and a.call.key is not None and a.call.key == b.call.key:
                merges.setdefault(a.call.denoiser, a.call)
                advance_together(runs)
            else:
                min(live, key=_position).advance()
    except Exception:
        log.debug("overlapping runs raised", exc_info=True)
        return None
    finally:
        for run in runs:
            run.cancel()
    if not all(map(_same, runs, references)):
        return None
    return {
        denoiser: call
        for denoiser, call in merges.items()
        if call.layout in denoiser.checked and call.layout not in denoiser.refused
    }


def _position(run: Run) -> tuple[int, bool]:
    """A run at an encoder is behind one at the denoiser, and one at the decoder is ahead."""
    return run.forwards, bool(run.call and run.call.denoiser.part == "decoder")


def _same(run: Run, reference: Run) -> bool:
    if run.failure:
        return False
    got, expected = _tensors(run), _tensors(reference)
    for index, (mine, theirs) in enumerate(zip(got, expected, strict=False)):
        if mine.shape == theirs.shape and (level := _level(theirs)):
            # The least noise can tip a pixel's value to the next level.
            got[index] = torch.where((mine.float() - theirs).abs() < 1.5 * level, theirs, mine)
    pipeline = run.pipeline
    dtypes = {getattr(module, "dtype", torch.float32) for module in pipeline.modules}
    if dtypes == {torch.float32} and pipeline.device.type == "cpu":
        return len(got) == len(expected) and all(map(_barely_differs, got, expected))
    return agrees(
        got, expected, lambda: _tensors(solo(pipeline, reference.arguments, reference.seed))
    )


def _level(values: torch.Tensor) -> float:
    """The step between the values of a picture that has been rounded to 8 bits, and otherwise 0."""
    if not values.is_floating_point():
        return float(values.dtype == torch.uint8)
    levels = values.float() * 255
    return 1 / 255 if torch.allclose(levels, levels.round(), 0, 1e-3) else 0


def _barely_differs(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if got.shape != expected.shape or not got.numel():
        return got.shape == expected.shape
    peak = float(expected.double().abs().max())
    return torch.allclose(got.double(), expected.double(), 0, _MOST_DRIFT * peak, equal_nan=True)


def _tensors(run: Run) -> list[torch.Tensor]:
    def flatten(value: Any) -> list[torch.Tensor]:
        if isinstance(value, list | tuple | dict):
            parts = value.values() if isinstance(value, dict) else value
            return [tensor for part in parts for tensor in flatten(part)]
        if isinstance(value, Image.Image | np.ndarray):
            return [torch.from_numpy(np.array(value))]
        return [value] if isinstance(value, torch.Tensor) else []

    return flatten(media(run.result) or extras(run.result))


def _try_padding(call: Call) -> None:
    """Lets a denoiser merge texts of different lengths, if that changes neither's output."""
    denoiser, steady = call.denoiser, call.denoiser.steady
    denoiser.ragged, denoiser.steady = True, False
    try:
        pair = [denoiser.describe((), call.arguments, Digests())]
        pair += filter(None, [denoiser.with_another_text(call)])
        denoiser.ragged = len(pair) == 2 and matches_lone_forwards(pair)
    except Exception:  # an attention backend that takes no mask, say
        denoiser.ragged = False
    denoiser.steady = steady
