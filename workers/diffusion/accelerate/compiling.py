"""torch.compile for denoisers, underneath everything that parks or caches."""

from typing import Any

import torch

from ....transport.errors import ConfigError
from ..cache.stock import blocks_of


def compile_denoisers(denoisers: dict[str, Any], whole: bool) -> None:
    """Blocks of one kind share their code, so compiling them takes a fraction of the whole's time.

    torch compiles for a fixed batch size first, and for any size once it has seen a second. The
    warm-up shows it 1, 2 and 3 requests, so that no request waits for that."""
    if not denoisers:
        raise ConfigError("compile: none of this pipeline's components takes a timestep")
    # A UNet's blocks have several widths, and beyond this limit torch silently stops compiling.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for model in denoisers.values():
        kinds = getattr(model, "_repeated_blocks", None) or ()
        blocks = [module for module in model.modules() if type(module).__name__ in kinds]
        blocks = blocks or blocks_of(model)
        for module in [model] if whole or not blocks else blocks:
            module.forward = torch.compile(module.forward)
