"""The plugin interface's helpers for models, on models that no shipped stage uses them for."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig

from omnistage import plugin
from omnistage.plugin import Context, Decoder, Turns

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}


def test_every_name_that_the_plugin_module_lists_can_be_imported():
    assert all(getattr(plugin, name) is not None for name in plugin.__all__)
    assert not hasattr(plugin, "Nothing")


@torch.no_grad()
@pytest.mark.parametrize("config", [LlamaConfig(**SIZES), MistralConfig(**SIZES, sliding_window=4)])
def test_a_decoder_gives_stock_logits_to_requests_that_share_steps_even_after_a_failed_one(config):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config)
    model = copy.deepcopy(stock)
    decoder, embed = Decoder(model.model, model.lm_head), model.get_input_embeddings()
    texts = [torch.randint(50, (length,)) for length in (1, 7, 700)]
    contexts = [Context(embed(text), torch.arange(len(text))) for text in texts]
    assert decoder.step(contexts[2:])[0].logits is None  # a long prompt takes two steps
    for _ in range(3):
        failing = model.lm_head.register_forward_hook(lambda *_: 1 / 0)
        with failing, pytest.raises(ZeroDivisionError):
            decoder.step(contexts)
        for at, reading in enumerate(decoder.step(contexts)):
            expected = stock(texts[at][None]).logits[0, -1]
            torch.testing.assert_close(reading.logits, expected, atol=1e-4, rtol=1e-4)
            texts[at] = torch.cat([texts[at], expected.argmax()[None]])
            contexts[at].unread = embed(texts[at][-1:])


def test_calls_that_take_turns_draw_what_they_would_alone_and_a_cancelled_one_unwinds():
    layer, ended = torch.nn.Identity(), []
    Turns.pause_before(layer)

    def call():
        try:
            return [layer(torch.rand(())).item() for _ in range(3)]
        finally:
            ended.append(True)

    cpu = torch.device("cpu")
    first, second, third = (Turns(call, torch.Generator().manual_seed(n), cpu) for n in range(3))
    third.advance()
    third.cancel()
    assert ended == [True]
    assert [first.advance() & second.advance() for _ in range(4)] == [False, False, False, True]
    for seed, turns in enumerate((first, second)):
        torch.manual_seed(seed)
        assert (turns.result, turns.forwards) == (call(), 3)
