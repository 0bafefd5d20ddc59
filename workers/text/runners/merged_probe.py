"""Finds out at load how much of a model its `generate` calls can share, by trials against stock."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...model.merged.merger import MergedCall
from ...model.merged.module_state import ModuleState
from ...runtime.device.memory import is_out_of_memory
from ..sequence import Sequence, decoder_sequence
from .merged import MergedRunner
from .trial import Outcome, Trial, attention_modules, examples

LONG_STACK = 8256  # The tokens that a trial pads to. Many models change at 2,048, 4,096 or 8,192.
Judge = Callable[[Outcome], Module | None]


@torch.inference_mode()
def probe_merged(model: Any, max_length: int) -> tuple[MergedRunner, bool]:
    """Return the model's runner, and whether its requests can overlap without harm."""
    late = "position_ids" in inspect.signature(model.forward).parameters
    prompts = examples(model, max_length if late else 0)
    plain = MergedRunner(model, state := ModuleState(model))
    try:
        single, judge = _attempt(partial(_single_trial, plain, prompts[1]))
    except _Failed:  # Stock itself refuses positions that jump.
        prompts = examples(model)
        single, judge = _single_trial(plain, prompts[1])
    runner = MergedRunner(model, state)  # Only now, as BigBird's first call replaces modules.
    _probe_cache(runner, partial(single.run, runner), judge, prompts[1])
    _measure_cache(runner)
    padding = min(max_length, 256 if model.config.is_encoder_decoder else LONG_STACK) - 16
    return runner, _probe_sharing(runner, Trial(model, prompts, decodes=3), max(0, padding))


def _single_trial(runner: MergedRunner, prompt: Sequence) -> tuple[Trial, Judge]:
    trial = Trial(runner.model, [replace(prompt, cache_key="trial")], decodes=1)
    return trial, trial.judge(partial(trial.run, runner))


def _probe_cache(
    runner: MergedRunner, run: Callable[[], Outcome], judge: Judge, prompt: Sequence
) -> None:
    """Turn on a cache, chunked prefill and reuse, as far as each gives the stock result."""
    config, chunk = runner.model.generation_config, runner.chunk
    if config.use_cache is False:  # Training often leaves this in a checkpoint.
        config.use_cache = True
        config.use_cache = _passes(run, judge)
    if runner.model.config.is_encoder_decoder:
        return
    runner.chunk, runner.chunks = 3, True
    if not _passes(run, judge):
        runner.scans_by_token = True
        runner.chunks = runner.scans_by_token = _passes(run, judge)
    runner.resumes = runner.chunks

    def run_after_its_start() -> Outcome:
        start = replace(prompt, tokens=prompt.tokens[:2], cache_key="trial")
        Trial(runner.model, [start], decodes=0).run(runner)
        return run()

    runner.resumes = runner.resumes and _passes(run_after_its_start, judge)
    runner.chunk = chunk
    runner.drop()


def _measure_cache(runner: MergedRunner) -> None:
    """Find a cache's size from two prompts. A sliding window makes the real one smaller."""
    sizes = []
    for length in (2, 10):
        sequence = Sequence([5] * length)
        if runner.model.config.is_encoder_decoder:
            sequence = decoder_sequence(runner.model, sequence)
        sequence.size = length + 1
        runner.forward([sequence])
        sizes.append(runner.held_bytes())
        runner.release(sequence)
    runner.token_bytes = math.ceil((sizes[1] - sizes[0]) / 8)
    runner.fixed_bytes = max(0, sizes[0] - 2 * runner.token_bytes)


def _probe_sharing(runner: MergedRunner, trial: Trial, padding: int) -> bool:
    """Demote the stacked modules that fail, until the trial passes or none is left."""
    merger, model = runner.merger, runner.model
    while True:
        stackable = list(merger.stackable)
        trial.watched = [*attention_modules(model), *stackable]
        fault = model
        with suppress(_Failed):
            fault = _first_fault(runner, trial, padding)
        if fault is None:
            merger.stackable = {module: None for module in stackable if module in merger.stacked}
            return True
        if not stackable:
            return False
        if stackable == list(merger.stackable):  # A stacked forward that raises demotes itself.
            end = max(map(merger.order.__getitem__, fault.modules()))
            before = [module for module in stackable if merger.order[module] <= end]
            culprit = max(before or stackable, key=merger.order.__getitem__)
            merger.demote(culprit, "a stacked forward differs from stock")


def _first_fault(runner: MergedRunner, trial: Trial, padding: int) -> Module | None:
    """Run the trial stacked, and then padded as if beside a long request.

    A module must give the stock result in both, and by the same operations. One that goes another
    way at great lengths, such as Doge's choice of keys, would take a short request along."""
    with _Operations() as short:
        got = _attempt(partial(trial.run, runner))
    judge = trial.judge(partial(trial.run, runner, alone=True))
    if (fault := judge(got)) or not runner.merger.stacked:
        return fault
    runner.merger.extra_padding = padding
    try:
        with _Operations() as long:
            got = _attempt(partial(trial.run, runner))
    finally:
        runner.merger.extra_padding = 0
    return judge(got) or next((key[0] for key in long.seen if key not in short.seen), None)


class _Operations(TorchFunctionMode):
    """Notes which of torch's functions each stacked module calls, and among how many it ranks.

    Padding would change which of two equal keys comes first."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[tuple[Module, str, int], None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (call := MergedCall.current()) is not None and call.module is not None:
            ranked = args[0].shape[-1] if func.__name__ == "topk" else 0
            self.seen[call.module, func.__name__, ranked] = None
        return func(*args, **kwargs or {})


class _Failed(Exception):
    """A run raised an error that says something about the model."""


def _attempt(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Failed from error


def _passes(run: Callable[[], Any], judge: Judge = lambda _: None) -> bool:
    with suppress(_Failed):
        return judge(_attempt(run)) is None
    return False
