"""A request's tokens, and the state that a runner needs to compute the next one."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from ...stages.options.common import Count
from ..model.control.lora import Selection
from ..runtime.finite import require_finite

EMBEDDED = -1  # The id of a token that was given as an embedding.


class Prefilled(Struct):
    """A prompt that was read outside the packed forward: by a stock forward, or another stage."""

    keys: Any  # [layers, 1, heads, tokens, dim]
    values: Any
    logits: Any  # For the next token.
    next_position: Count  # Less than the token count if an image's tokens share positions.


class MediaItem(NamedTuple):
    """What an encoder reads in one call: a picture, a clip or a video, or all of one kind."""

    kind: str
    digest: bytes
    inputs: dict[str, Any]  # For a stock forward of a prompt that has no other media.


@dataclass
class BeamSearch:
    """A beam search, which `generate` runs. No token is certain until the search has ended."""

    arguments: dict[str, Any]  # For `generate`.
    seed: int
    found: list[int] | None = None


@dataclass(eq=False)
class Sequence:
    """One request's prompt and generated tokens.

    For an encoder-decoder model, `tokens` are the decoder's, and `inputs` has the source."""

    tokens: list[int]
    size: int = 0  # The most tokens that the sequence may reach.
    prompt_text: str | None = None
    continued: bool = True  # The answer continues the prompt's text, and is not a new chat turn.
    # A prompt that is more than its token ids has one of these three.
    inputs: dict[str, Any] = field(default_factory=dict)  # For a stock forward: media, a source.
    embeds: Tensor | None = None  # [tokens, width]
    prefilled: Prefilled | None = None
    source_length: int = 0  # The tokens that an encoder-decoder model's encoder reads.
    has_media: bool = False
    warnings: list[str] = field(default_factory=list)  # About settings that shaped no prompt.
    dropped_messages: int = 0  # By `fit_history`.
    unencoded: list[MediaItem] = field(default_factory=list)
    # Once the items are encoded: for each kind, a function that returns its encoder's output.
    features: dict[str, Callable[[], Any]] = field(default_factory=dict)

    ignore_eos: bool = False
    returns_cache: bool = False
    adapters: Selection = ()  # Sequences share a step only if these are equal.
    cache_key: Hashable = None  # Sequences share a prefix only if this is equal, and not None.
    cache_salt: Hashable = None
    hidden_layers: list[int] = field(default_factory=list)  # Whose hidden states to return.
    search: BeamSearch | None = None

    cached_tokens: int = 0
    shift: int = 0  # A token's position id less its index in `tokens`, from `shifted_from` on.
    shifted_from: int = 0
    ended: bool = False  # The answer is complete. One more step may read its last tokens.
    prefill_rows: int = 0  # The prompt tokens that it has asked to read in its next packed step.
    # A sequence that was in a failed forward steps alone until its KV is recomputed. Otherwise the
    # one at fault could wipe the others' KV again and again.
    recomputing: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._states: list[Tensor] = []  # The wanted hidden states of each token.

    @property
    def plain(self) -> bool:
        """Whether the token ids are the whole prompt."""
        return not self.inputs and self.embeds is None and self.prefilled is None

    @property
    def needs_whole_cache(self) -> bool:
        """Whether it ever holds the KV of tokens that have left a sliding window."""
        return bool(self.returns_cache or self.inputs or self.prefilled)

    def positions(self, start: int, end: int) -> list[int]:
        return [at + self.shift * (at >= self.shifted_from) for at in range(start, end)]

    def count_cached(self, start: int, end: int) -> None:
        """Note that these tokens' KV was reused, unless it is being rebuilt for the answer."""
        if len(self.tokens) == self.prompt_length:
            self.cached_tokens = (self.cached_tokens if start else 0) + end - start

    def stock_inputs(self, count: int) -> dict[str, Any]:
        """Return a stock forward's arguments: `count` tokens if it is `plain`, else its prompt."""
        if self.embeds is not None:
            return {"inputs_embeds": self.embeds[None]}
        return self.inputs or {"input_ids": torch.tensor([self.tokens[:count]])}

    def keep_states(self, output: Any, start: int = 0, rows: slice = slice(None)) -> None:
        """Keep the wanted hidden states of a forward, whose `rows` are the tokens from `start`."""
        if self.hidden_layers:
            kept = [output.hidden_states[layer][..., rows, :] for layer in self.hidden_layers]
            self._states[start:] = torch.stack(kept).cpu().unbind(-2)  # A retry overwrites them.

    def hidden_states(self) -> list[Tensor]:
        whole = torch.stack(self._states, -2)
        require_finite(whole, "the hidden states")
        return list(whole)


Prompt = Sequence | Callable[[], Sequence]  # With media, it is the slow call that makes one.


def decoder_sequence(model: Any, prompt: Sequence, constrained: bool = False) -> Sequence:
    """Return an encoder-decoder model's sequence, which has `prompt` as its source.

    A `constrained` answer starts after the token that the model forces, which neither choices nor
    a grammar would allow."""
    config = model.generation_config
    start = config.decoder_start_token_id
    tokens = [int(config.bos_token_id if start is None else start)]
    if constrained and config.forced_bos_token_id is not None:
        tokens.append(config.forced_bos_token_id)
    length = prompt.prompt_length
    inputs = prompt.stock_inputs(length)
    return Sequence(tokens, inputs=inputs, source_length=length, has_media=prompt.has_media)
