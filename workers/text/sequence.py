"""A request's tokens, and the interface of what runs the model on them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..scheduler import Need


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    size: int  # the most tokens that it may come to
    ignore_eos: bool = False
    reused: int = 0
    adapters: Hashable = ()  # and their scales: it shares a step or a prefix only with its like


class Runner(Protocol):
    def need(self, sequence: Sequence) -> Need: ...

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
        raise FloatingPointError("the model's logits are not finite; try a wider dtype")
