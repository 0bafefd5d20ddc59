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

from ...runtime.device.memory import is_out_of_memory
from ..sequence import Sequence, decoder_sequence
from .merged import MergedRunner
from .trial import Outcome, Trial, attention_modules, examples

Judge = Callable[[Outcome], Module | None]


@torch.inference_mode()
def probe_merged(runner: MergedRunner, max_length: int, with_image: Sequence | None) -> bool:
    """Set the runner up for its model. Return False if requests disturb each other regardless."""
    model = runner.model
    late = "position_ids" in inspect.signature(model.forward).parameters
    prompts = examples(model, max_length if late else 0)
    with runner.merger.module_state.discovering():
        if not _passes(partial(Trial(model, prompts[1:2], decodes=0).run, runner)):
            prompts = examples(model)  # Stock itself refuses positions that jump.
        if with_image:
            _passes(partial(Trial(model, [with_image], decodes=0).run, runner))
        single = Trial(model, [replace(prompts[1], cache_key="trial")], decodes=1)
        judge = single.judge(partial(single.run, MergedRunner(model)))
    _probe_cache(runner, partial(single.run, runner), judge, prompts[1])
    _measure_cache(runner)
    return _probe_sharing(runner, Trial(model, prompts, decodes=3))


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
    runner.chunks = runner.resumes = _passes(run, judge)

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


def _probe_sharing(runner: MergedRunner, trial: Trial) -> bool:
    """Demote the stacked modules that fail, until the trial passes or none is left."""
    merger, model = runner.merger, runner.model
    owners = merger.module_state.owners
    while stateful := [m for m in merger.stackable if not owners.isdisjoint(m.modules())]:
        merger.demote(stateful[0], "it keeps a request's state on a module")
    while True:
        stackable = list(merger.stackable)
        trial.watched = [*attention_modules(model), *stackable]
        fault = model
        with suppress(_Failed):
            got = _attempt(partial(trial.run, runner))
            fault = trial.judge(partial(trial.run, runner, alone=True))(got)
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


class _Failed(Exception):
    """A run raised an error that says something about the model."""


def _attempt(run: Callable[[], Outcome]) -> Outcome:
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
