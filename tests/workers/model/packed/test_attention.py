"""Every attention kernel equals the stock model, through any sharing and moving of pages."""

import copy
import random

import pytest
import torch
from torch.nn.attention import varlen

from omnistage.workers.model.packed import attention
from omnistage.workers.model.packed.cache import FREED, KVCache
from omnistage.workers.text.runners.packed import PackedRunner
from omnistage.workers.text.sequence import Sequence
from tests.support.text_models import tiny

MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "gemma2": MIXED | {"head_dim": 64, "attn_logit_softcapping": 2.0},
    "gpt_oss": MIXED | {"head_dim": 20, "num_local_experts": 4},
    "qwen3": MIXED | {"head_dim": 72, "use_sliding_window": True},
}
TORCH_VARLEN = varlen.varlen_attn


def paged_flash(query, keys, values, starts, *rest, **named):
    """FlashAttention's paged kernel, by torch's documentation. Its meta kernel checks the call."""
    meta = [each.to("meta") for each in (query, keys, values, starts, *rest)]
    TORCH_VARLEN(*meta, **{k: v.to("meta") if torch.is_tensor(v) else v for k, v in named.items()})
    pages, lengths, (left, right) = named["block_table"], named["seqused_k"], named["window_size"]
    assert {each.dtype for each in (pages, lengths, starts, *rest)} == {torch.int32}
    assert not keys.shape[1] % 256 and right == 0 and lengths.max() <= named["max_k"]
    outputs = []
    for own, table, length in zip(query.split(starts.diff().tolist()), pages, lengths, strict=True):
        assert len(own) <= named["max_q"]
        behind = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        mask = (behind >= 0) & (behind <= (length if left < 0 else left))
        k, v = (
            x[table].flatten(0, 1)[:length][mask.any(0)].transpose(0, 1) for x in (keys, values)
        )
        output = torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1), k, v, mask[:, mask.any(0)], scale=named["scale"], enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [*((kind, each) for kind in MODELS for each in ("native", "gathered")), ("qwen3", "flash")],
)
@torch.inference_mode()
def test_random_traffic_under_a_tight_budget_equals_stock_and_leaks_no_page(
    kind, kernel, monkeypatch
):
    stock, draws = tiny(kind, **MODELS[kind]), random.Random(0)
    if kernel == "gathered":
        monkeypatch.setattr(attention, "library", lambda: None)
    monkeypatch.setattr(varlen, "varlen_attn", paged_flash)
    runner = PackedRunner(copy.deepcopy(stock), cache := KVCache(fused=kernel == "flash"))
    running, texts, reused = [Sequence([5, 6])], [[5, 6]], 0
    runner.forward(running)
    runner.release(running.pop())
    runner.chunk = 24
    runner.set_budget(cache.bytes_for(400 + 4 * cache.page_size))
    for _ in range(70):
        text = draws.choice(texts)
        text = text[: draws.randint(0, 2 * len(text))][:280]
        text += draws.choices(range(64), k=draws.choice([1, 3, 20, 130]))
        arrival = Sequence(text, cache_key="", returns_cache=draws.random() < 0.2)
        running += [arrival] * (len(running) < 5)
        while not runner.fits(running):
            runner.release(running.pop())
        batch = draws.sample(running, draws.randint(1, len(running)))
        for sequence in batch:
            runner.need(sequence)
        for sequence, logits in zip(batch, runner.forward(batch), strict=True):
            if logits is not None:
                expected = stock(torch.tensor([sequence.tokens]), logits_to_keep=1).logits[0, -1]
                torch.testing.assert_close(logits, expected, atol=2e-4, rtol=2e-4)
                sequence.tokens.append(draws.randrange(64))
                if draws.random() < 0.25:
                    runner.release(running.pop(running.index(sequence)))
                    reused += sequence.cached_tokens
            texts.append(list(sequence.tokens))
        assert cache.held_bytes() <= cache.budget
        for pool in cache.pools.values():  # What is not in use must never be read.
            for index in pool._free if kernel != "flash" else ():
                for buffer in (buffer for layer in pool.layers for buffer in layer.buffers):
                    buffer[index * cache.page_size :][: cache.page_size] = torch.nan
    for sequence in running:
        runner.release(sequence)
    runner.drop()
    assert reused > 100 and FREED.users == 1
    assert not any(pool.used for pool in cache.pools.values()) and not cache.held_bytes()
