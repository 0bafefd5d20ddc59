"""The two stages of the hand-off benchmark."""

import torch

BYTES = 64 * 2**20


class Giver:
    """A stage that returns the same large tensor for each request."""

    def __init__(self, device: str) -> None:
        self._tensor = torch.arange(BYTES // 8, device=device)

    def __call__(self, number: int) -> torch.Tensor:
        """Write `number` into the tensor, so that a stale copy would show."""
        self._tensor[0] = number
        return self._tensor


def touch(tensor: torch.Tensor, device: str) -> int:
    """Read from every page, so that none is left to be mapped later."""
    here = tensor.to(device)[::512]
    return int(here.numpy().sum() if here.is_cpu else here.sum())
