"""Writes a LoRA adapter for a tiny Flux, for the tests of ranks and remote stages."""

import torch
from safetensors.torch import save_file


def save_adapter(pipe, file):
    random, halves = torch.Generator().manual_seed(0), {}
    for name, layer in pipe.transformer.named_modules():
        if name.endswith(("to_v", "to_out.0")):
            for half, shape in (("A", (2, layer.in_features)), ("B", (layer.out_features, 2))):
                halves[f"transformer.{name}.lora_{half}.weight"] = torch.randn(
                    shape, generator=random
                )
    save_file(halves, file)
