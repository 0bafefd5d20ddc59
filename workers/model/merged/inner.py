"""Runs several calls' inner `generate` as one static batch, each row with its own random numbers.

A depth decoder makes the same number of tokens for every frame of every request, so no row waits
for another. Its forwards are small, and most of their time is Python's, which a batch spends once.
"""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...nested import leaves
from ...runtime.batch_keys import by_value
from ..engine import global_generators
from ..parking import park
from ..wrapping import Function
from .merger import UNSTACKED, MergedCall
from .stack import Unstackable
from .verdicts import Forward

_generators: ContextVar[list[torch.Generator] | None] = ContextVar("generators", default=None)


def inner_generate(model: Any, stock: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what `stock` would, from a batch if other calls are at the same point."""
    call, tensors = MergedCall.current(), leaves((args, kwargs), Tensor)
    if call is None or call.stack_key is None or {len(tensor) for tensor in tensors} != {1}:
        return stock(*args, **kwargs)
    generator = global_generators(model.device)[-1]
    given = kwargs | {"random_states": generator.get_state()[None]}
    settings = by_value([args, kwargs, vars(model.generation_config)], type)
    batched = partial(_generate_rows, stock, model.device)
    if (answer := park(Forward(call, model, batched, args, given, settings))) is UNSTACKED:
        return stock(*args, **kwargs)
    output, states = answer
    generator.set_state(states[0].clone())
    return output


def _generate_rows(
    stock: Function, device: torch.device, *args: Any, random_states: Tensor, **kwargs: Any
) -> tuple[Any, Tensor]:
    """Call `generate` with a generator's state for each row, and return the new states too."""
    generators = [torch.Generator(device).set_state(state.clone()) for state in random_states]
    token = _generators.set(generators)
    try:
        output = stock(*args, **kwargs)
    finally:
        _generators.reset(token)
    return output, torch.stack([generator.get_state() for generator in generators])


def sample_by_row(stock: Function, /, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `_get_logits_processor`, so that each row of a batch draws from its own generator."""
    config, found = generation_config, stock(generation_config, *args, **kwargs)
    if (generators := _generators.get()) is None:
        return found
    may_end = config.eos_token_id is not None and config.min_length < config.max_length
    if may_end or config.num_beams > 1 or config.num_return_sequences > 1:
        raise Unstackable("its rows may differ in length")
    if config.do_sample:
        config.do_sample = False  # It is this call's copy. The loop takes the token drawn here.
        found.append(_Draw(generators))
    return found


class _Draw:
    """A logits processor that leaves only the drawn token with a score."""

    def __init__(self, generators: list[torch.Generator]) -> None:
        self._generators = generators

    def __call__(self, seen: Tensor, scores: Tensor) -> Tensor:
        rows = zip(scores.softmax(-1).split(1), self._generators, strict=True)
        tokens = torch.cat([torch.multinomial(row, 1, generator=own) for row, own in rows])
        return torch.zeros_like(scores).scatter_(1, tokens, 1)
