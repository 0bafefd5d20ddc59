"""The interface between the text engine and the code that runs its model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import BatchFeature

from ...model.merged.merger import Merger
from ...runtime.finite import NonFiniteOutput
from ...runtime.scheduler import Need
from ..sequence import Sequence
from .slices import Slicer

STEP_TOKENS = 1024  # Bounds a forward's activations. A longer prompt takes several steps.
KEPT_PREFIXES = 64  # The most finished requests whose state is kept for later prompts.
# The `features` of the sequence that a call reads. The model's encoders return these, unrun.
FEATURES: ContextVar[dict[str, Callable[[], Any]]] = ContextVar("features")
_PROMPTS_IN_A_SLICE = 4  # Long ones, while others decode. Each adds to the shortest possible step.


class Runner(ABC):
    """Computes next-token logits, and holds the KV of each sequence until it is released.

    While any sequence is decoding, a step takes at most `chunk` prompt tokens. A decoding sequence
    counts as zero rows, so it is in every step."""

    merger: Merger

    def __init__(self, model: Any) -> None:
        self.model = model
        self.chunk = STEP_TOKENS
        self.decoding: set[Sequence] = set()

    @abstractmethod
    def need(self, sequence: Sequence) -> Need:
        """Tell the scheduler which sequences may share this one's next step."""

    @abstractmethod
    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        """Return each sequence's logits, or None if its prompt takes more steps.

        The logits are on the model's device, and are valid until the next step."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Forget a sequence. If it comes again, its KV is computed again from its tokens."""

    @abstractmethod
    def set_budget(self, budget: int) -> None:
        """Bound the bytes that the KV of running and finished sequences may take."""

    @abstractmethod
    def fits(self, sequences: Collection[Sequence]) -> bool:
        """Return whether the budget holds these sequences' KV, up to their next tokens."""

    @abstractmethod
    def longest(self, whole: bool = False) -> int:
        """Return the most tokens that one sequence can have. With `whole`, no window is freed."""

    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def drop(self) -> None:
        """Free all memory, the prefix cache included. No sequence may be running."""

    def reserve(self) -> None:  # noqa: B027
        """Take back the memory that `drop` freed."""

    def rows_per_step(self) -> int:
        """Return the most prompt tokens that the next step may take."""
        return self.chunk if self.decoding else max(self.chunk, STEP_TOKENS)

    def slice_need(self, sequence: Sequence) -> Need:
        """Return the need of a prompt with media, whose steps alternate with those of decodes."""
        key = None if sequence.recomputing else ("media", sequence.adapters)
        rows = min(len(sequence.tokens) + sequence.source_length, self.chunk)
        return Need(key, rows / _PROMPTS_IN_A_SLICE, yields=True)

    def advance_slice(self, calls: list[Any]) -> list[Any]:
        """Advance stock forwards by a step's worth of work. One that has not ended gives None."""
        with self._slicer.slice(self.rows_per_step()):
            return self.merger.advance(calls)

    @cached_property
    def _slicer(self) -> Slicer:
        return Slicer(self.model)


def checked_logits(logits: Tensor) -> Tensor:
    """Raise unless each row has a finite maximum. Banned tokens are -inf."""
    if not logits.amax(-1).isfinite().all():
        raise NonFiniteOutput("the logits")
    return logits


def shared_length(one: list[int], other: list[int]) -> int:
    """Return the length of the common prefix. Comparing slices keeps most of the work in C."""
    at, most = 0, min(len(one), len(other))
    for step in (256, 16, 1):
        while at + step <= most and one[at : at + step] == other[at : at + step]:
            at += step
    return at


def to_model(inputs: dict[str, Any], model: Any) -> Any:
    """Move the tensors in `inputs` to the model's device, and cast floats to its dtype."""
    return BatchFeature(inputs).to(model.device, model.dtype)
