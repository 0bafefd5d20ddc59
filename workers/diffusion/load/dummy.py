"""Builds a model from its config alone, with random weights."""

import zlib
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel


def random_model(
    name: str, kind: Any, folder: Path, dtype: torch.dtype, device: torch.device
) -> Any:
    """The weights depend only on the component's name, its config and the kind of device."""
    model = _without_weights(kind, folder, dtype)
    in_float32 = set(model._keep_in_fp32_modules or ())
    if isinstance(model, PreTrainedModel):  # the two libraries' own rules
        in_float32 = in_float32 if dtype == torch.float16 else set()
        in_float32.update(model._keep_in_fp32_modules_strict or ())
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    weights = {}
    for key, tensor in model.state_dict().items():
        own = torch.float32 if in_float32.intersection(key.split(".")) else dtype
        own = own if tensor.is_floating_point() else tensor.dtype
        if tensor.is_meta:
            weights[key] = _fill(key, torch.empty_like(tensor, dtype=own, device=device), generator)
        else:  # a buffer, which the constructor has computed
            weights[key] = tensor.to(device, own)
    model.load_state_dict(weights, assign=True)
    if isinstance(model, PreTrainedModel):
        model.tie_weights()
    return model.to(device).eval()


def _without_weights(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # some buffers are random too
            if issubclass(kind, PreTrainedModel):
                return kind._from_config(kind.config_class.from_pretrained(folder), dtype=dtype)
            return kind.from_config(kind.load_config(folder))
    finally:
        torch.set_default_dtype(default)


def _fill(key: str, weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """torch's default scale, at which no layer amplifies its input: float16 stays finite."""
    if key.endswith("bias"):
        return weight.zero_()
    if not weight.is_floating_point() or weight.squeeze().ndim < 2:  # a norm's gain
        return weight.fill_(1)
    bound = weight[0].numel() ** -0.5
    return weight.uniform_(-bound, bound, generator=generator)
