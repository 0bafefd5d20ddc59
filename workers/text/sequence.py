"""A request's tokens, and the state that a runner needs to compute the next one."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.control.lora import Selection
from ..runtime.finite import require_finite

EMBEDDED = -1  # The id of a token that was given as an embedding.


class Prefilled(NamedTuple):
    """The result of a prefill that ran outside the packed forward."""

    layers: list[tuple[Tensor, Tensor]]  # Keys and values: [1, heads, tokens, dim].
    logits: Tensor
    next_position: int  # Less than the token count if an image's tokens share positions.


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
    inputs: dict[str, Any] = field(default_factory=dict)  # For a stock forward: images, a source.
    embeds: Tensor | None = None  # [tokens, width]
    prefilled: Prefilled | None = None
    source_length: int = 0  # The tokens that an encoder-decoder model's encoder reads.

    ignore_eos: bool = False
    adapters: Selection = ()  # Sequences share a step or a prefix only if these are equal.
    salt: str | None = None  # Sequences share a prefix only if their `cache_salt` is equal.
    hidden_layers: list[int] = field(default_factory=list)  # Whose hidden states to return.
    search: BeamSearch | None = None

    cached_tokens: int = 0
    shift: int = 0  # A generated token's position id, less its index in `tokens`.
    ended: bool = False  # The answer is complete. One more step may read its last tokens.
    prefill_rows: int = 0  # The prompt tokens that it has asked to read in its next packed step.
    # A sequence that was in a failed forward steps alone until its KV is recomputed. Otherwise the
    # one at fault could wipe the others' KV again and again.
    recomputing: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._states: list[tuple[int, Tensor]] = []

    @property
    def plain(self) -> bool:
        """Whether the token ids are the whole prompt."""
        return not self.inputs and self.embeds is None and self.prefilled is None

    @property
    def cache_key(self) -> Hashable:
        return self.adapters, self.salt

    def keep_states(self, output: Any, start: int = 0, rows: slice = slice(None)) -> None:
        """Keep the wanted hidden states of a forward, whose `rows` are the tokens from `start`."""
        if self.hidden_layers:
            kept = [output.hidden_states[layer][..., rows, :] for layer in self.hidden_layers]
            self._states.append((start, torch.stack(kept).cpu()))

    def hidden_states(self) -> list[Tensor]:
        start, last = self._states[-1]
        whole = last.new_empty(*last.shape[:-2], start + last.shape[-2], last.shape[-1])
        for start, chunk in self._states:  # After a retry, later chunks overwrite earlier ones.
            whole[..., start : start + chunk.shape[-2], :] = chunk
        require_finite(whole, "the hidden states")
        return list(whole)


def decoder_start(model: Any) -> int:
    """Return the first decoder token of an encoder-decoder model."""
    start = model.generation_config.decoder_start_token_id
    return int(model.generation_config.bos_token_id if start is None else start)
