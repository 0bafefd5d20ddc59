"""Decides whether the packed path serves a model: from its config, then by trying it."""

from typing import Any

import torch
from torch import Tensor

from .packed import PackedRunner
from .sequence import Sequence

# Settings that change greedy output and that only `generate` applies, with their neutral values.
_GENERATE_ONLY = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": None,
    "suppress_tokens": None,
}


class Unservable(Exception):
    """The message says why."""


class _Watched(PackedRunner):
    """Notes what the model asks of its attention."""

    windowed = False
    token_bytes = 0

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        for name, given in (("attention_mask", rest[0] if rest else None), *kwargs.items()):
            if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
                raise Unservable(f"its attention takes `{name}`")
        self.windowed |= kwargs.get("sliding_window") is not None
        self.token_bytes += (key.nbytes + value.nbytes) // key.shape[2]
        return super().attend(module, query, key, value, **kwargs)


@torch.inference_mode()
def probe(model: Any, max_length: int) -> int:
    """Returns the KV bytes of one token, or raises Unservable. The model is left as it was."""
    config = model.config.get_text_config()
    _check_settings(model, config, max_length)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    rows = torch.randint(vocabulary, (2, 6), generator=torch.Generator().manual_seed(0))
    expected = model(input_ids=rows.to(model.device), use_cache=False).logits[:, -1].float().cpu()
    stock_attention = model.config._attn_implementation
    try:
        runner = _Watched(model, capacity=12, prefix_reuse=False)
        sequences = [Sequence(row[:5], 5, 6) for row in rows.tolist()]
        runner.forward(sequences)
        token_bytes = runner.token_bytes
        for sequence, row in zip(sequences, rows.tolist(), strict=True):
            sequence.tokens = row
        got = torch.stack([row for row in runner.forward(sequences) if row is not None])
    except Unservable:
        raise
    except Exception as error:
        raise Unservable(f"a packed forward raised {error!r}") from error
    finally:
        model.set_attn_implementation(stock_attention)

    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
    if window and window < max_length and not runner.windowed:
        raise Unservable("its sliding window is not passed to its attention")
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.15
    if not token_bytes or not (got - expected).norm() <= tolerance * expected.norm():
        raise Unservable("a packed forward differs from a stock one")
    return token_bytes


def _check_settings(model: Any, config: Any, max_length: int) -> None:
    """What a short trial cannot show."""
    if not model.is_backend_compatible():
        raise Unservable("its attention cannot be replaced")
    others = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    if others:
        raise Unservable(f"it has {', '.join(sorted(others))} layers")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        # Dynamic RoPE needs no such check: it starts beyond the longest length that we accept.
        if each.get("rope_type") == "longrope":
            switch = each["original_max_position_embeddings"]
            if max_length > switch:
                raise Unservable(f"its RoPE changes beyond {switch} tokens (see max_model_len)")
    for name, neutral in _GENERATE_ONLY.items():
        if getattr(model.generation_config, name, None) not in (None, neutral, []):
            raise Unservable(f"its generation config sets `{name}`")
