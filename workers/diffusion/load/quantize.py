"""Quantizes components: with torchao after they are loaded, with other back ends as they load."""

import importlib.util
from typing import Any

import diffusers
import torch
import transformers
from diffusers.utils import is_nvidia_modelopt_version

from ....stages.types.diffusion_loading import BACKENDS, LoadingOptions
from ....transport.errors import ConfigError, unknown
from ...model.quantize import bitsandbytes_config, build_config, torchao_config, torchao_quantize
from .components import ComponentSpec, read_config

_MODELOPT = "'nvidia-modelopt<0.38'"  # Every other back end's package has the back end's name.


def before_loading(
    specs: dict[str, ComponentSpec], options: LoadingOptions, dtype: torch.dtype
) -> dict[str, Any]:
    """Check every choice before a weight is read, and return the configs that loaders take."""
    models = {name: spec for name, spec in specs.items() if spec.is_model}
    for name in options.quantization:
        if name not in models or "." in name:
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
                torchao_config(option, settings)
            case "gguf":
                settings = {"compute_dtype": dtype} | settings
                configs[name] = build_config(option, diffusers.GGUFQuantizationConfig, settings)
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
            torchao_quantize(f"quantization.{name}", getattr(pipe, name), settings, device)


def _require(subject: str, backend: str | None) -> None:
    """Raise unless the back end's package is installed. `subject` starts the message."""
    if backend in BACKENDS and importlib.util.find_spec(backend) is None:
        package = _MODELOPT if backend == "modelopt" else backend
        raise ConfigError(f"{subject} needs {backend}: pip install {package}")
    if backend == "modelopt":  # diffusers needs this before it loads a checkpoint.
        importlib.import_module("modelopt.torch.opt").enable_huggingface_checkpointing()


def _bitsandbytes_config(option: str, settings: dict[str, Any], kind: Any) -> Any:
    library = diffusers if issubclass(kind, diffusers.ModelMixin) else transformers
    config = bitsandbytes_config(option, settings, library)
    if library is diffusers and not torch.accelerator.is_available():
        raise ConfigError(f"{option}: diffusers loads with bitsandbytes only on a GPU")
    return config


def _modelopt_config(option: str, settings: dict[str, Any], kind: Any) -> Any:
    if not issubclass(kind, diffusers.ModelMixin):
        raise ConfigError(f"{option}: ModelOpt is for diffusers components, not {kind.__name__}")
    if is_nvidia_modelopt_version(">=", "0.38"):  # It would load, and then fail every forward.
        raise ConfigError(f"{option}: diffusers cannot use this ModelOpt: pip install {_MODELOPT}")
    config = build_config(option, diffusers.NVIDIAModelOptConfig, settings)
    if config.quant_type != settings["quant_type"]:  # diffusers would fall back to FP8.
        problem = unknown("type", settings["quant_type"], config.quanttype_to_numbits)
        raise ConfigError(f"{option}.quant_type: {problem}")
    return config
