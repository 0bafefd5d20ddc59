"""Calls that share a module get what they would alone, or else the module is no longer shared."""

import pytest
import torch
from torch import nn

from omnistage.workers.model.merged.merger import MergedCall, Merger
from omnistage.workers.model.merged.module_state import ModuleState
from omnistage.workers.model.merged.stack import Unstackable


class Layer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.rows = body, nn.Linear(4, 4), []
        self.linear.register_forward_hook(lambda _, args, out: self.rows.append(len(out)))

    def forward(self, x, cache):
        return self.linear(self.body(x, cache))


class Cache:
    def __init__(self, length):
        self.length, self.states = length, {0: torch.full((1, 1, 4), float(length))}


def merged(layer, caches):
    calls = [MergedCall(lambda own=own: layer(torch.ones(1, 1, 4), own)) for own in caches]
    for call in calls:
        call.stack_key = 1
    return layer.merger.advance(calls)


def sharing(body):
    layer = Layer(body)
    layer.merger = Merger(layer, [layer], ModuleState())
    return layer


@pytest.mark.parametrize(
    "body",
    [
        lambda x, cache: cache.states[0].mul_(2) + x,
        lambda x, cache: setattr(cache, "states", {0: cache.states[0] + x}) or cache.states[0],
        lambda x, cache: x * (torch.arange(1) + cache.length).log().view(1, 1, 1),
        lambda x, cache: x * (2 if isinstance(cache, Cache) and cache.length > 0 else 3),
    ],
    ids=["a state changed in place", "a state replaced", "a length", "a decision that all share"],
)
@torch.inference_mode()
def test_each_call_keeps_its_own_cache_as_the_stack_changes(body):
    layer, caches, twins = sharing(body), [*map(Cache, (1, 5, 9))], [*map(Cache, (1, 5, 9))]
    for step in ([0, 1, 2], [0, 1, 2], [2, 0], [1], [0, 1, 2]):
        got = merged(layer, [caches[at] for at in step])
        assert layer.rows[-1] == len(step)
        torch.testing.assert_close(got, [layer(torch.ones(1, 1, 4), twins[at]) for at in step])


@pytest.mark.parametrize(
    "body", [lambda x, cache: x * (2 if cache.length > 4 else 3), lambda x, c: x.mul_(c.length)]
)
@torch.inference_mode()
def test_a_module_that_needs_one_length_for_all_is_demoted_and_then_right(body):
    layer, caches = sharing(body), [Cache(1), Cache(5)]
    with pytest.raises(Unstackable):
        merged(layer, caches)
    assert "forward" not in vars(layer) and layer in layer.merger.demoted
    expected = [layer(torch.ones(1, 1, 4), cache) for cache in caches]
    torch.testing.assert_close(merged(layer, caches), expected)
