"""Quantizes components: with torchao once they are loaded, with the others as they load."""

import importlib
import importlib.util
from typing import Any

import diffusers
import torch
import transformers
from diffusers.utils import is_nvidia_modelopt_version
from transformers.quantizers.base import get_keys_to_not_convert

from ....stages.types.diffusion_loading import LoadingOptions
from ....transport.errors import ConfigError, unknown
from ...model.engine import weight_bytes
from .components import Part, read_config
from .settings import check_keys

_PACKAGES = {
    "torchao": "torchao",
    "bitsandbytes": "bitsandbytes",
    "gguf": "gguf",
    "modelopt": "'nvidia-modelopt<0.38'",
}


def while_loading(
    parts: dict[str, Part], options: LoadingOptions, dtype: torch.dtype
) -> dict[str, Any]:
    """Checks every choice before a weight is read. Returns the configs that loaders take."""
    models = {name: part for name, part in parts.items() if part.is_model}
    for name in options.quantization:
        if name not in models:
            raise ConfigError(f"quantization.{name}: {unknown('model component', name, models)}")
    configs = {}
    for name, part in models.items():
        option = f"quantization.{name}"
        backend, settings = options.quantization_of(name)
        if saved := not part.file and read_config(part.folder).get("quantization_config"):
            if backend:
                raise ConfigError(f"{option}: its checkpoint is already quantized")
            if options.load_format == "dummy":
                raise ConfigError(
                    f"load_format: {name} is pre-quantized, and random weights are not; "
                    "use the original model with `quantization`"
                )
            _require(f"model: {name} is pre-quantized, and", saved.get("quant_method"))
        if backend:
            _require(f"{option}:", backend)
            if backend == "torchao":
                _torchao(option, settings)
            else:
                configs[name] = _CONFIGS[backend](option, settings, part.kind, dtype)
    return configs


def after_loading(pipe: Any, options: LoadingOptions, device: torch.device) -> None:
    for name in options.quantization:
        backend, settings = options.quantization_of(name)
        if backend == "torchao":
            _quantize(f"quantization.{name}", getattr(pipe, name), settings, device)


def _require(who: str, backend: str) -> None:
    if backend in _PACKAGES and importlib.util.find_spec(backend) is None:
        raise ConfigError(f"{who} needs {backend}: pip install {_PACKAGES[backend]}")
    if backend == "modelopt":  # diffusers asks for this before it loads a checkpoint
        importlib.import_module("modelopt.torch.opt").enable_huggingface_checkpointing()


def _quantize(option: str, model: Any, settings: dict[str, Any], device: torch.device) -> None:
    """Layer by layer on `device`, which need not have room for the unquantized checkpoint. By
    default it spares the layers that diffusers' and transformers' own torchao loaders spare."""
    from torchao.quantization import quantize_

    config, spared = _torchao(option, settings)
    layers = {n: layer for n, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    for part in spared:
        if not any(f"{part}." in f"{name}." for name in layers):
            raise ConfigError(f"{option}.modules_to_not_convert: no linear layer is in {part!r}")
    if isinstance(model, transformers.PreTrainedModel):
        spared = spared or get_keys_to_not_convert(model)
    else:
        spared = [*spared, *(model._keep_in_fp32_modules or ())]
    before = weight_bytes([model])
    for name, layer in layers.items():
        if not any(f"{part}." in f"{name}." for part in spared):
            try:
                quantize_(layer.to(device), config)
            except (AssertionError, ImportError, RuntimeError, ValueError) as error:
                what = f"{type(config).__name__} to {name} on {device}"
                raise ConfigError(f"{option}: torchao cannot apply {what}: {error}") from error
    if weight_bytes([model]) == before:
        raise ConfigError(f"{option}: has no effect, as no linear layer of it suits this config")


def _torchao(option: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """The config, and the modules to leave as they are."""
    from torchao import quantization
    from torchao.core.config import AOBaseConfig
    from torchao.quantization.granularity import Granularity

    def named(parent: type) -> dict[str, Any]:
        found = vars(quantization).items()
        return {n: kind for n, kind in found if isinstance(kind, type) and issubclass(kind, parent)}

    settings, kinds = dict(settings), named(AOBaseConfig)
    name, spared = settings.pop("quant_type"), settings.pop("modules_to_not_convert", [])
    if name not in kinds:
        raise ConfigError(f"{option}.quant_type: {unknown('config', name, kinds)}")
    if (grain := settings.get("granularity")) is not None:
        if grain not in ("PerRow", "PerTensor"):
            problem = unknown("granularity", grain, ("PerRow", "PerTensor"))
            raise ConfigError(f"{option}.granularity: {problem}")
        settings["granularity"] = named(Granularity)[grain]()
    # Left on, it changes torch's float32 matmul precision for the whole process.
    if hasattr(kinds[name], "set_inductor_config"):
        settings.setdefault("set_inductor_config", False)
    return _built(option, kinds[name], settings), [spared] if isinstance(spared, str) else spared


def _bitsandbytes(option: str, settings: dict[str, Any], kind: Any, dtype: torch.dtype) -> Any:
    library = diffusers if issubclass(kind, diffusers.ModelMixin) else transformers
    config = _built(option, library.BitsAndBytesConfig, settings)
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ConfigError(f"{option}: set `load_in_4bit` or `load_in_8bit`")
    if library is diffusers and not torch.accelerator.is_available():
        raise ConfigError(f"{option}: diffusers loads with bitsandbytes only on a GPU")
    return config


def _gguf(option: str, settings: dict[str, Any], kind: Any, dtype: torch.dtype) -> Any:
    return _built(option, diffusers.GGUFQuantizationConfig, {"compute_dtype": dtype} | settings)


def _modelopt(option: str, settings: dict[str, Any], kind: Any, dtype: torch.dtype) -> Any:
    if not issubclass(kind, diffusers.ModelMixin):
        raise ConfigError(f"{option}: ModelOpt is for diffusers components, not {kind.__name__}")
    if is_nvidia_modelopt_version(">=", "0.38"):  # it would load, and then fail every forward
        install = f"pip install {_PACKAGES['modelopt']}"
        raise ConfigError(f"{option}: diffusers cannot quantize with this ModelOpt: {install}")
    config = _built(option, diffusers.NVIDIAModelOptConfig, settings)
    if config.quant_type != settings["quant_type"]:  # diffusers would go on with FP8
        problem = unknown("type", settings["quant_type"], config.quanttype_to_numbits)
        raise ConfigError(f"{option}.quant_type: {problem}")
    return config


_CONFIGS = {"bitsandbytes": _bitsandbytes, "gguf": _gguf, "modelopt": _modelopt}


def _built(option: str, kind: Any, settings: dict[str, Any]) -> Any:
    check_keys(option, settings, kind)
    try:
        dtypes = {
            key: getattr(torch, value)
            for key, value in settings.items()
            if key.endswith("dtype") and isinstance(value, str)
        }
        return kind(**settings | dtypes)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{option}: {error}") from error
