"""Builds a model from its config alone, with random weights, for `load_format: dummy`."""

import zlib
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel
from transformers.modeling_utils import local_torch_dtype

from .components import ComponentSpec


def empty_model(spec: ComponentSpec, dtype: torch.dtype) -> Any:
    """Build a model whose weights are on the meta device."""
    kind, own_rng = spec.kind, torch.random.fork_rng(devices=[])
    with local_torch_dtype(dtype), init_empty_weights(include_buffers=False), own_rng:
        torch.default_generator.manual_seed(0)  # Some buffers are random too.
        if not issubclass(kind, PreTrainedModel):
            return kind.from_config(kind.load_config(spec.folder))
        model = kind._from_config(kind.config_class.from_pretrained(spec.folder), dtype=dtype)
    model.tie_weights()
    return model


def random_model(name: str, spec: ComponentSpec, dtype: torch.dtype, device: torch.device) -> Any:
    """Build a model whose weights depend only on its name, its config and the kind of device."""
    model = empty_model(spec, dtype)
    # Each library has its own rule for the layers that stay in float32.
    in_float32 = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16 or not isinstance(model, PreTrainedModel):
        in_float32.update(model._keep_in_fp32_modules or ())
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    weights = {}
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor = tensor.to(torch.float32 if in_float32.intersection(key.split(".")) else dtype)
        if tensor.is_meta:  # Anything else is a buffer, which the constructor has computed.
            tensor = _fill(key, torch.empty_like(tensor, device=device), generator)
        weights[key] = tensor.to(device)
    model.load_state_dict(weights, assign=True)
    if isinstance(model, PreTrainedModel):
        model.tie_weights()
    return model.to(device).eval()


def _fill(key: str, weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Use torch's default scale, at which no layer amplifies its input, so float16 stays finite."""
    if key.endswith("bias"):
        return weight.zero_()
    if not weight.is_floating_point() or weight.squeeze().ndim < 2:  # A norm's gain.
        return weight.fill_(1)
    bound = weight[0].numel() ** -0.5
    return weight.uniform_(-bound, bound, generator=generator)
