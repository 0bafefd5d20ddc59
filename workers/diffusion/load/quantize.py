"""Quantizes components: with torchao after they are loaded, with other back ends as they load."""

import importlib.util
from typing import Any

import diffusers
import torch
import transformers
from diffusers.utils import is_nvidia_modelopt_version
from transformers.quantizers.base import get_keys_to_not_convert

from ....stages.types.diffusion_loading import BACKENDS, LoadingOptions
from ....transport.errors import ConfigError, unknown
from ...model.engine import weight_bytes
from .components import ComponentSpec, read_config
from .settings import check_keys

_MODELOPT = "'nvidia-modelopt<0.38'"  # Every other back end's package has the back end's name.
_GRANULARITIES = ("PerRow", "PerTensor")


def before_loading(
    specs: dict[str, ComponentSpec], options: LoadingOptions, dtype: torch.dtype
) -> dict[str, Any]:
    """Check every choice before a weight is read, and return the configs that loaders take."""
    models = {name: spec for name, spec in specs.items() if spec.is_model}
    for name in options.quantization:
        if name not in models:
            raise ConfigError(f"quantization.{name}: {unknown('model component', name, models)}")
    configs = {}
    for name, spec in models.items():
        option = f"quantization.{name}"
        backend, settings = options.quantization_of(name)
        if saved := not spec.is_file and read_config(spec.folder).get("quantization_config"):
            if backend:
                raise ConfigError(f"{option}: its checkpoint is already quantized; leave this out")
            if options.load_format == "dummy":
                raise ConfigError(
                    f"load_format: {name} is pre-quantized, and random weights are not; "
                    "use the original model with `quantization`"
                )
            _require(f"model: {name} is pre-quantized, and", saved.get("quant_method"))
        _require(f"{option}:", backend)
        match backend:
            case "torchao":
                _torchao_config(option, settings)
            case "gguf":
                settings = {"compute_dtype": dtype} | settings
                configs[name] = _build_config(option, diffusers.GGUFQuantizationConfig, settings)
            case "bitsandbytes":
                configs[name] = _bitsandbytes_config(option, settings, spec.kind)
            case "modelopt":
                configs[name] = _modelopt_config(option, settings, spec.kind)
    return configs


def after_loading(pipe: Any, options: LoadingOptions, device: torch.device) -> None:
    """Quantize the components for which torchao was chosen."""
    for name in options.quantization:
        backend, settings = options.quantization_of(name)
        if backend == "torchao":
            _quantize(f"quantization.{name}", getattr(pipe, name), settings, device)


def _require(subject: str, backend: str | None) -> None:
    """Raise unless the back end's package is installed. `subject` starts the message."""
    if backend in BACKENDS and importlib.util.find_spec(backend) is None:
        package = _MODELOPT if backend == "modelopt" else backend
        raise ConfigError(f"{subject} needs {backend}: pip install {package}")
    if backend == "modelopt":  # diffusers needs this before it loads a checkpoint.
        importlib.import_module("modelopt.torch.opt").enable_huggingface_checkpointing()


def _quantize(option: str, model: Any, settings: dict[str, Any], device: torch.device) -> None:
    """Quantize layer by layer on `device`, which need not have room for the unquantized model.

    By default this skips the layers that diffusers' and transformers' own torchao loaders skip."""
    from torchao.quantization import quantize_

    config, skipped = _torchao_config(option, settings)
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


def _torchao_config(option: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return torchao's config, and the modules to leave unquantized."""
    from torchao import quantization
    from torchao.core.config import AOBaseConfig

    exported = vars(quantization).items()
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
    config = _build_config(option, kinds[name], settings)
    return config, [skipped] if isinstance(skipped, str) else skipped


def _bitsandbytes_config(option: str, settings: dict[str, Any], kind: Any) -> Any:
    library = diffusers if issubclass(kind, diffusers.ModelMixin) else transformers
    config = _build_config(option, library.BitsAndBytesConfig, settings)
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ConfigError(f"{option}: set `load_in_4bit` or `load_in_8bit`")
    if library is diffusers and not torch.accelerator.is_available():
        raise ConfigError(f"{option}: diffusers loads with bitsandbytes only on a GPU")
    return config


def _modelopt_config(option: str, settings: dict[str, Any], kind: Any) -> Any:
    if not issubclass(kind, diffusers.ModelMixin):
        raise ConfigError(f"{option}: ModelOpt is for diffusers components, not {kind.__name__}")
    if is_nvidia_modelopt_version(">=", "0.38"):  # It would load, and then fail every forward.
        raise ConfigError(f"{option}: diffusers cannot use this ModelOpt: pip install {_MODELOPT}")
    config = _build_config(option, diffusers.NVIDIAModelOptConfig, settings)
    if config.quant_type != settings["quant_type"]:  # diffusers would fall back to FP8.
        problem = unknown("type", settings["quant_type"], config.quanttype_to_numbits)
        raise ConfigError(f"{option}.quant_type: {problem}")
    return config


def _build_config(option: str, kind: Any, settings: dict[str, Any]) -> Any:
    """Instantiate a back end's config class, with dtype names turned into torch's dtypes."""
    check_keys(option, settings, kind)
    named = [key for key in settings if key.endswith("dtype") and isinstance(settings[key], str)]
    try:
        return kind(**settings | {key: getattr(torch, settings[key]) for key in named})
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{option}: {error}") from error
