"""A request's tokens, and the interface of what runs the model on them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..runtime.finite import NonFiniteOutput, require_finite
from ..runtime.scheduler import Need

STEP_TOKENS = 1024  # bounds a forward's activations; a longer prompt takes several steps
EMBEDDED = -1  # stands for a token that was given as an embedding


class Prefilled(NamedTuple):
    """What is left of tokens that were read outside the packed forward."""

    layers: list[tuple[Tensor, Tensor]]  # keys and values: [1, heads, tokens, dim]
    logits: Tensor
    next_position: int  # below the number of tokens where an image's tokens share positions


@dataclass
class Search:
    """A beam search, which `generate` runs. No token is certain until it has ended."""

    arguments: dict[str, Any]  # for `generate`
    seed: int
    found: list[int] | None = None


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated; of an encoder-decoder's decoder
    prompt_length: int
    size: int  # the most tokens that it may come to
    ignore_eos: bool = False
    reused: int = 0
    adapters: Hashable = ()  # and their scales: it shares a step or a prefix only with its like
    salt: str | None = None  # it shares a prefix only with requests of the same `cache_salt`
    # A prompt that is more than its tokens has one of these three.
    inputs: dict[str, Any] = field(default_factory=dict)  # for a stock forward: images, a source
    embeds: Tensor | None = None  # [tokens, width]
    prefilled: Prefilled | None = None
    shift: int = 0  # from a generated token's index to its position
    ended: bool = False  # the answer has; a last step reads the tokens that are still unread
    layers: list[int] = field(default_factory=list)  # whose hidden states are wanted
    search: Search | None = None
    _states: list[tuple[int, Tensor]] = field(default_factory=list)

    @property
    def plain(self) -> bool:
        return not self.inputs and self.embeds is None and self.prefilled is None

    @property
    def cache_key(self) -> Hashable:
        return self.adapters, self.salt

    def keep_states(self, every: tuple[Tensor, ...], start: int, rows: slice = slice(None)) -> None:
        """`rows` of a forward's hidden states are those of its tokens from `start` on."""
        kept = torch.stack([every[layer][..., rows, :] for layer in self.layers])
        self._states.append((start, kept.cpu()))

    def hidden_states(self) -> list[Tensor]:
        start, last = self._states[-1]
        whole = last.new_empty(*last.shape[:-2], start + last.shape[-2], last.shape[-1])
        for start, piece in self._states:  # a token that was read twice is written twice
            whole[..., start : start + piece.shape[-2], :] = piece
        require_finite(whole, "the hidden states")
        return list(whole)


class Runner(Protocol):
    def need(self, sequence: Sequence) -> Need: ...

    def rows_per_step(self) -> int:
        """The most prompt tokens in the next step."""

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        """Each one's next-token logits, or None for one whose prompt takes more steps."""

    def release(self, sequence: Sequence) -> None: ...

    def held_bytes(self) -> int | None:
        """The memory of the KV cache, if it is ours to count."""

    def drop_cache(self) -> None:
        """While no request runs."""

    def reserve_cache(self) -> None:
        """Takes back the memory that `drop_cache` gave up."""


def check_finite(logits: Tensor) -> None:
    """Each row needs a best token. A banned one, at minus infinity, is no fault."""
    if not logits.amax(-1).isfinite().all():
        raise NonFiniteOutput("the logits")


def placed(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    def place(tensor: Tensor) -> Tensor:
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    return {name: place(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def decoder_start(model: Any) -> int:
    start = model.generation_config.decoder_start_token_id
    return int(model.generation_config.bos_token_id if start is None else start)


def trial_sequence(model: Any, prompt: list[int]) -> Sequence:
    """With room for a few more tokens."""
    if model.config.is_encoder_decoder:
        source = {"input_ids": torch.tensor([prompt])}
        return Sequence([decoder_start(model)], 1, 8, ignore_eos=True, inputs=source)
    return Sequence(list(prompt), len(prompt), len(prompt) + 3, ignore_eos=True)
