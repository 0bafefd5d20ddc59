"""Finds the dtype of a checkpoint's weights, for a stage that is given none."""

import os
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open

from .components import ComponentSpec

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def checkpoint_dtype(model: Path, variant: str | None) -> torch.dtype:
    """Return the commonest dtype in the largest weight file, since diffusers has no "auto".

    Quantized weights and their scales are skipped: they do not tell the dtype to compute in."""
    files = [*model.glob("*.safetensors"), *model.glob("*/*.safetensors")]
    files = [f for f in files if (f".{variant}" in f.name if variant else len(f.suffixes) == 1)]
    if model.is_file() and model.suffix == ".safetensors":
        files = [model]
    if not files:
        return torch.float32
    with safe_open(max(files, key=os.path.getsize), "pt") as file:
        names = file.keys()
        kinds = [file.get_slice(n).get_dtype() for n in names if n.endswith((".weight", ".bias"))]
    counts = Counter(_FLOATS[kind] for kind in kinds if kind in _FLOATS)
    return max(counts, key=counts.__getitem__, default=torch.bfloat16)


def modular_dtype(specs: dict[str, ComponentSpec]) -> torch.dtype:
    """Return the dtype of a modular pipeline's largest local weights, or else bfloat16.

    Weights on the hub may be in several repositories, and are not downloaded yet."""
    local = (s.folder for s in specs.values() if s.folder and os.path.isdir(s.model))
    files = [file for folder in local for file in folder.glob("*.safetensors")]
    return checkpoint_dtype(max(files, key=os.path.getsize), None) if files else torch.bfloat16
