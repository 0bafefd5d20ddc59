"""Loads a stock pipeline."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from safetensors import safe_open

from ...stages.loading import LoadingOptions


def load_pipe(
    options: LoadingOptions, dtype: torch.dtype | None, device: torch.device, kwargs: Any
) -> Any:
    """With its weights on `device`, which is the CPU for a stage that offloads them."""
    model = options.model
    if dtype is None:
        folder = model if os.path.isdir(model) else DiffusionPipeline.download(model, **kwargs)
        dtype = checkpoint_dtype(Path(folder), kwargs.get("variant"))
    pipe = DiffusionPipeline.from_pretrained(model, dtype=dtype, **kwargs)
    return pipe if "device_map" in kwargs else pipe.to(device)


def checkpoint_dtype(folder: Path, variant: str | None) -> torch.dtype:
    """The commonest dtype in the largest weight file; diffusers itself has no "auto"."""
    files = [*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")]
    files = [f for f in files if (f".{variant}" in f.name if variant else len(f.suffixes) == 1)]
    if not files:
        return torch.float32
    with safe_open(max(files, key=os.path.getsize), "pt") as file:
        names = file.keys()
        ((commonest, _),) = Counter(file.get_slice(n).get_dtype() for n in names).most_common(1)
    return {"F32": torch.float32, "F16": torch.float16}.get(commonest, torch.bfloat16)
