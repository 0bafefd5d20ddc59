"""The interface between the text engine and the code that runs its model."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from transformers import BatchFeature

from ...runtime.finite import NonFiniteOutput
from ...runtime.scheduler import Need
from ..sequence import Sequence

STEP_TOKENS = 1024  # Bounds a forward's activations. A longer prompt takes several steps.


class Runner(ABC):
    """Computes next-token logits, and holds the KV of each sequence until it is released."""

    @abstractmethod
    def need(self, sequence: Sequence) -> Need:
        """Tell the scheduler which sequences may share this one's next step."""

    @abstractmethod
    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        """Return each sequence's logits on the CPU, or None if its prompt takes more steps."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    def rows_per_step(self) -> int:
        """Return the most prompt tokens that the next step may take."""
        return STEP_TOKENS


def checked_logits(logits: Tensor) -> Tensor:
    """Fetch logits from the device. Each row needs a finite maximum; banned tokens are -inf."""
    logits = logits.float().cpu()
    if not logits.amax(-1).isfinite().all():
        raise NonFiniteOutput("the logits")
    return logits


def to_model(inputs: dict[str, Any], model: Any) -> Any:
    """Move the tensors in `inputs` to the model's device, and cast floats to its dtype."""
    return BatchFeature(inputs).to(model.device, model.dtype)
