"""Applies the `compile` option, underneath every wrapper that parks or caches a forward."""

from typing import Any

import torch

from ..blocks import blocks_of


def compile_denoiser(model: Any, whole: bool) -> None:
    """Compile the model's repeated blocks, or the model itself if it has none or `whole` is set.

    Blocks of one class share their code, so they compile in a fraction of the whole model's time.
    torch compiles for a fixed batch size first, and for any size once it has seen a second one. The
    warm-up runs batches of 1, 2 and 3 requests, so that no request waits for that."""
    kinds = getattr(model, "_repeated_blocks", None) or ()
    blocks = [each for each in model.modules() if type(each).__name__ in kinds] or blocks_of(model)
    for module in [model] if whole or not blocks else blocks:
        # A UNet's blocks have several widths, and beyond this limit torch silently stops compiling.
        # torch's global setting would not do: it is a context variable, which no greenlet inherits.
        module.forward = torch.compile(module.forward, recompile_limit=64)  # type: ignore[call-overload]
