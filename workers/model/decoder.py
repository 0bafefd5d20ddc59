"""Steps a stock transformers decoder on embeddings, with one forward for all requests.

For the language model inside a larger model, whose inputs are not just token ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..runtime.scheduler import Need

CHUNK = 512  # of a longer prompt, a step reads this many embeddings
_ATTENTION = "omnistage_contexts"


class Context:
    """What a decoder has read of one request, and the embeddings that it reads next.

    `positions` are the prompt's, in a row or in one row an axis. Later ones count on from there."""

    def __init__(self, embeds: Tensor, positions: Tensor) -> None:
        self.unread = embeds  # tokens x width
        self.length = 0
        self._positions = positions
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def rows(self) -> int:
        return min(len(self.unread), CHUNK)

    @property
    def need(self) -> Need:
        return Need("decoder", self.rows)

    def next_positions(self) -> Tensor:
        at = torch.arange(self.length, self.length + self.rows)
        known = at.clamp(max=self._positions.shape[-1] - 1)
        return self._positions[..., known] + at - known

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.length:  # anything beyond it is left from a step that failed
            old_keys, old_values = (old[:, :, : self.length] for old in self._layers[layer])
            keys, values = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        self._layers[layer] = keys, values
        return keys, values


class Reading(NamedTuple):
    """One request's part of a step."""

    embeds: Tensor  # those that were read
    hidden: Tensor  # their last hidden states
    logits: Tensor | None  # for the next token, on the CPU; None while embeddings are unread


class Decoder:
    """Takes over the attention of `model`, which maps `inputs_embeds` to hidden states."""

    rows_per_step = 2 * CHUNK  # so a long prompt leaves room for the others' tokens

    def __init__(self, model: Any, head: torch.nn.Module) -> None:
        self._model, self._head = model, head
        AttentionInterface.register(_ATTENTION, _attend)
        model.set_attn_implementation(_ATTENTION)

    def step(self, contexts: list[Context]) -> list[Reading]:
        """If it raises, no context has moved."""
        embeds = [context.unread[: context.rows] for context in contexts]
        positions = torch.cat([context.next_positions() for context in contexts], -1)
        output = self._model(
            inputs_embeds=torch.cat(embeds)[None],
            position_ids=positions.unsqueeze(-2).to(embeds[0].device),
            use_cache=False,
            contexts=contexts,
        )
        hidden = output.last_hidden_state[0].split([context.rows for context in contexts])
        logits = self._head(torch.stack([states[-1] for states in hidden])).float().cpu()
        readings = []
        for context, read, states, scores in zip(contexts, embeds, hidden, logits, strict=True):
            context.length += len(read)
            context.unread = context.unread[len(read) :]
            readings.append(Reading(read, states, None if len(context.unread) else scores))
        return readings


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, tokens, dim]: the contexts' new tokens, end to end
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    contexts: list[Context],
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    sizes = [context.rows for context in contexts]
    parts = (whole.split(sizes, 2) for whole in (query, key, value))
    outputs = []
    for context, queries, keys, values in zip(contexts, *parts, strict=True):
        keys, values = context.extend(module.layer_idx, keys, values)
        mask = None  # the stock function then sees to a first chunk and to a single token
        if sliding_window or (context.length and context.rows > 1):
            at = torch.arange(keys.shape[2], device=keys.device)
            behind = at[context.length :, None] - at
            mask = ((behind >= 0) & (behind < (sliding_window or len(at))))[None, None]
        outputs.append(sdpa_attention_forward(module, queries, keys, values, mask, **kwargs)[0])
    return torch.cat(outputs, 1), None
