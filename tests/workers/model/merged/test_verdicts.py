"""With verdicts, a layer that cannot be stacked is found out before it harms any call."""

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from omnistage.workers.model.merged.merger import MergedCall, Merger
from omnistage.workers.model.merged.module_state import ModuleState
from omnistage.workers.model.merged.stack import Stack
from omnistage.workers.model.merged.verdicts import Verdicts
from omnistage.workers.model.parking import park


class Layer(nn.Module):
    layer_idx = 0

    def __init__(self, body):
        super().__init__()
        self.body, self.linear, self.config = body, nn.Linear(4, 4), hf.PreTrainedConfig()

    def forward(self, x, cache):
        keys, values = cache.update(x[:, None], 2 * x[:, None], 0)
        return self.linear(self.body(self, x, keys, values))


def attends(layer, x, keys, values):
    return ALL_ATTENTION_FUNCTIONS["sdpa"](layer, x[:, None], keys, values, None)[0].flatten(2)


def remembers(layer, x, *_):
    layer.total = getattr(layer, "total", 0) + x
    return layer.total


def decode(layer, seed, pause=lambda: None):
    """Take four steps after a prompt whose length is `seed`."""
    inputs = torch.randn(1, seed + 4, 4, generator=torch.Generator().manual_seed(seed))
    cache, outputs = hf.DynamicCache(), []
    cache.update(inputs[:, None, :seed], inputs[:, None, :seed], 0)
    for x in inputs[:, seed:].split(1, 1):
        outputs.append(layer(x, cache))
        pause()
    return torch.cat(outputs)


def together(layer, functions):
    merger = Merger(layer, [layer], ModuleState(layer))
    merger.verdicts, calls = Verdicts(), [*map(MergedCall, functions)]
    while not calls[0].dead:
        for call in calls:
            call.stack_key = True
        results = merger.advance(calls)
    return merger, results


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (attends, None),
        (lambda layer, x, keys, values: keys.mean(2), "differs from stock"),
        (lambda layer, x, *_: x + x[:1], "differs from stock"),
        (lambda layer, x, *_: x.view(1, 1, 4), "raised RuntimeError"),
        (remembers, "keeps a request's state"),
    ],
    ids=["attention", "padding is read", "rows mix", "one row only", "state"],
)
@torch.inference_mode()
def test_every_call_is_right_whether_or_not_the_layer_can_be_stacked(body, reason, monkeypatch):
    layer = Layer(body)
    if reason is None:  # Attention has no need to join the keys.
        join = Stack._concatenated

        def without_keys(stack, tensors, keys_only):
            assert not keys_only
            return join(stack, tensors, keys_only)

        monkeypatch.setattr(Stack, "_concatenated", without_keys)
    merger, got = together(layer, [lambda n=n: decode(layer, n, park) for n in (1, 5, 3)])
    assert reason in merger.demoted[layer] if reason else layer in merger.stacked
    for result, seed in zip(got, (1, 5, 3), strict=True):
        assert "total" not in vars(layer)
        torch.testing.assert_close(result, decode(layer, seed))
        vars(layer).pop("total", None)


@torch.inference_mode()
def test_a_call_that_changes_a_config_keeps_that_to_itself_and_is_not_stacked():
    layer = Layer(lambda layer, x, *_: x * layer.config.gain)
    layer.config.gain = 1

    def louder():
        layer.config.gain = 3
        return decode(layer, 2, park)

    merger, got = together(layer, [louder, lambda: decode(layer, 2, park)])
    assert layer.config.gain == 1 and not merger.stacked
    torch.testing.assert_close(got[1], decode(layer, 2))
    layer.config.gain = 3
    torch.testing.assert_close(got[0], decode(layer, 2))
