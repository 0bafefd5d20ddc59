"""Quantizes a transformers model's linear layers. Diffusion stages share the back ends' parts."""

import importlib.util
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from ...stages.options.quantization import TORCHAO_SHORTHANDS, Quantization
from ...transport.errors import ConfigError, unknown
from .checks import check_keys
from .engine import weight_bytes
from .native.library import library
from .native.weights import GROUP, PackedWeight, QuantizedWeight

_GRANULARITIES = ("PerRow", "PerTensor")
_FORMATS = {"int8": (8, True), "int4": (4, True), "fp8": (8, False)}  # Bits, and whether integers.


class Quantizer:
    """Applies the option `quantization`. Load the model with `load_kwargs`, then call `quantize`.

    `config` is the checkpoint's config.json. With `any_dtype`, `quantize` casts the model to
    `dtype`, so loading it in a narrower one saves memory."""

    def __init__(
        self,
        given: Quantization,
        config: dict[str, Any],
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> None:
        self._given, self._device = given, device
        self.load_kwargs: dict[str, Any] = {}
        self.any_dtype = False
        saved = config.get("quantization_config")
        if saved and given:
            raise ConfigError("quantization: the checkpoint is already quantized; leave this out")
        self._settings = dict(given) if isinstance(given, dict) else {}
        self._backend = self._settings.pop("backend", given and "torchao")
        on_cpu = device.type == "cpu" and dtype == torch.float32
        if isinstance(given, str) and on_cpu and library():
            self._backend, self.any_dtype = "native", True
        elif self._backend and importlib.util.find_spec(self._backend) is None:
            raise ConfigError(f"quantization: needs {self._backend}: pip install {self._backend}")
        elif self._backend == "bitsandbytes":
            config = bitsandbytes_config("quantization", self._settings, transformers)
            self.load_kwargs["quantization_config"] = config
        elif self._settings:
            torchao_config("quantization", self._settings)  # Refuses before any weight is read.
        if saved or self._backend == "bitsandbytes":  # Such weights cannot be moved afterwards.
            self.load_kwargs["device_map"] = {"": device}

    def quantize(self, model: Any) -> None:
        if self._backend not in ("native", "torchao"):
            return
        _replace_conv1d(model)
        if self._backend == "native":
            _quantize_natively(model, str(self._given))
        else:
            settings = self._settings or self._shorthand(model.dtype)
            torchao_quantize("quantization", model, settings, self._device)

    def _shorthand(self, dtype: torch.dtype) -> dict[str, Any]:
        if self._given != "int4":
            return {"quant_type": TORCHAO_SHORTHANDS[str(self._given)]}
        if self._device.type == "cpu":
            return {"quant_type": "PrototypeInt4WeightOnlyConfig", "group_size": GROUP}
        if dtype != torch.bfloat16:
            raise ConfigError("quantization: on a GPU, int4 needs `dtype: bfloat16`")
        packing = {"int4_packing_format": "tile_packed_to_4d"}  # torch's own kernel reads it.
        return {"quant_type": "Int4WeightOnlyConfig", "group_size": GROUP} | packing


def _quantize_natively(model: Any, kind: str) -> None:
    """Quantize for the native kernel, and widen the rest to float32. The head gets int8."""
    head = model.get_output_embeddings()
    kept = model._keep_in_fp32_modules or ()
    layers = [
        layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and not any(f"{each}." in f"{name}." for each in kept)
        if layer.in_features % GROUP == 0
    ]
    if not layers:
        raise ConfigError(f"quantization: no linear layer's inputs are a multiple of {GROUP}")
    for layer in layers:
        layer.weight.has_quantized_copy = True  # type: ignore[attr-defined]
        packed = PackedWeight.of(layer.weight, *_FORMATS["int8" if layer is head else kind])
        layer.weight = nn.Parameter(QuantizedWeight(packed), requires_grad=False)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = tensor.data.float()


def _replace_conv1d(model: Any) -> None:
    """Turn GPT-2's transposed linear layers into ordinary ones, which quantizers know."""
    for name, layer in list(model.named_modules()):
        if type(layer) is Conv1D:
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, linear)


def bitsandbytes_config(option: str, settings: dict[str, Any], library: Any) -> Any:
    """Return the config class of `library`, which is transformers or diffusers, filled in."""
    config = build_config(option, library.BitsAndBytesConfig, settings)
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ConfigError(f"{option}: set `load_in_4bit` or `load_in_8bit`")
    return config


def torchao_quantize(
    option: str, model: Any, settings: dict[str, Any], device: torch.device
) -> None:
    """Quantize layer by layer on `device`, which need not have room for the unquantized model.

    By default this skips the layers that diffusers' and transformers' own torchao loaders skip."""
    from torchao.quantization import quantize_

    config, skipped = torchao_config(option, settings)
    layers = {n: layer for n, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    for module in skipped:
        if not any(f"{module}." in f"{name}." for name in layers):
            raise ConfigError(f"{option}.modules_to_not_convert: no linear layer is in {module!r}")
    if isinstance(model, transformers.PreTrainedModel):
        skipped = skipped or get_keys_to_not_convert(model)
    else:
        skipped = [*skipped, *(model._keep_in_fp32_modules or ())]
    before = weight_bytes([model])
    for name, layer in layers.items():
        if not any(f"{module}." in f"{name}." for module in skipped):
            try:
                quantize_(layer.to(device), config)
            except (AssertionError, ImportError, RuntimeError, ValueError) as error:
                what = f"{type(config).__name__} to {name} on {device}"
                raise ConfigError(f"{option}: torchao cannot apply {what}: {error}") from error
    if weight_bytes([model]) == before:
        raise ConfigError(f"{option}: has no effect, as this config suits no linear layer in it")


def torchao_config(option: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return torchao's config, and the modules to leave unquantized."""
    from torchao import quantization
    from torchao.core.config import AOBaseConfig
    from torchao.prototype.quantization import int4

    exported = (vars(int4) | vars(quantization)).items()
    kinds = {n: x for n, x in exported if isinstance(x, type) and issubclass(x, AOBaseConfig)}
    settings = dict(settings)
    name, skipped = settings.pop("quant_type"), settings.pop("modules_to_not_convert", [])
    if name not in kinds:
        raise ConfigError(f"{option}.quant_type: {unknown('config', name, kinds)}")
    if (granularity := settings.get("granularity")) is not None:
        if granularity not in _GRANULARITIES:
            problem = unknown("granularity", granularity, _GRANULARITIES)
            raise ConfigError(f"{option}.granularity: {problem}")
        settings["granularity"] = getattr(quantization, granularity)()
    # Left on, this changes torch's float32 matmul precision for the whole process.
    if hasattr(kinds[name], "set_inductor_config"):
        settings.setdefault("set_inductor_config", False)
    config = build_config(option, kinds[name], settings)
    return config, [skipped] if isinstance(skipped, str) else skipped


def build_config(option: str, kind: Any, settings: dict[str, Any]) -> Any:
    """Instantiate a back end's config class, with dtype names turned into torch's dtypes."""
    check_keys(option, settings, kind)
    named = [key for key in settings if key.endswith("dtype") and isinstance(settings[key], str)]
    try:
        return kind(**settings | {key: getattr(torch, settings[key]) for key in named})
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{option}: {error}") from error
