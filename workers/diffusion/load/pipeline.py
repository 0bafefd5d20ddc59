"""Builds a stock pipeline: from a folder, a hub id or a file, or around loaded components."""

import os
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.loaders.single_file_utils import (
    CHECKPOINT_KEY_NAMES,
    SingleFileComponentError,
    fetch_diffusers_config,
    infer_diffusers_model_type,
    load_single_file_checkpoint,
)
from diffusers.models import modeling_utils
from diffusers.pipelines.pipeline_loading_utils import (
    _get_pipeline_class,
    _resolve_custom_pipeline_and_cls,
)
from diffusers.quantizers import PipelineQuantizationConfig

from ....stages.types.diffusion_loading import LoadingOptions
from ....transport.errors import ConfigError, InvalidRequest
from ..components import models_of
from . import modular, quantize
from .addons import load_addons
from .components import Checkpoint, ComponentSpec, config_folder, find_class
from .dtypes import checkpoint_dtype, modular_dtype
from .dummy import empty_model, random_model
from .fit import fitting
from .settings import apply_settings


def load_pipe(
    options: LoadingOptions, dtype: torch.dtype | None, device: torch.device, kwargs: Any
) -> Any:
    """Load the pipeline onto `device`. A `dtype` of None stands for the checkpoint's."""
    given = {"variant": options.variant, "trust_remote_code": options.trust_remote_code}
    kwargs = kwargs | {key: value for key, value in given.items() if value is not None}
    try:
        pipe = _load(options, dtype, device, kwargs)
    except SingleFileComponentError as error:
        missing = error.message.splitlines()[0]
        raise ConfigError(f"model: {missing} Say where they are in `components`") from error
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise ConfigError(
            f"trust_remote_code: {options.model} comes with Python code of its own. "
            "Read it, then set `trust_remote_code: true` to run it"
        ) from error
    with fitting(partial(models_of, pipe), device):
        load_addons(pipe, options)
        quantize.after_loading(pipe, options, device)
        return pipe if "device_map" in kwargs else pipe.to(device)


def _load(
    options: LoadingOptions, dtype: torch.dtype | None, device: torch.device, kwargs: Any
) -> Any:
    """Load the components that the options change, and let diffusers load the others."""
    modules: dict[str, Any] = {}
    kind = DiffusionPipeline
    from_file, dummy = os.path.isfile(options.model), options.load_format == "dummy"
    if name := options.pipeline_class:
        kind = find_class("pipeline_class", name, modules, DiffusionPipeline | ModularPipeline)
    elif not from_file and modular.is_modular(options.model, kwargs):
        kind = ModularPipeline
    if is_modular := issubclass(kind, ModularPipeline):
        if from_file:
            raise ConfigError("model: a modular pipeline needs a folder or a hub id, not a file")
        pipe = modular.empty_pipeline(kind, options.model, kwargs)
    model = (kwargs.get("config") or _infer_config(options.model)) if from_file else options.model
    # diffusers neither downloads nor loads a component that is passed to it, even as None.
    passed: dict[str, Any] = dict.fromkeys(options.components)
    if from_file or dummy or is_modular or os.path.isdir(model):
        folder = config_folder(model, kwargs)
    else:
        folder = Path(kind.download(model, **kwargs, **passed))
    checkpoint = Checkpoint(model, folder, kwargs, modules)
    if is_modular:
        specs = modular.components(pipe, checkpoint, options)
    else:
        kind = _pipeline_class(kind, folder, kwargs)
        specs = checkpoint.components(kind, options)
    if dtype is None and dummy:
        dtype = torch.bfloat16
    elif dtype is None and is_modular:
        dtype = modular_dtype(specs)
    elif dtype is None:
        weights = Path(options.model) if from_file else folder
        dtype = checkpoint_dtype(weights, kwargs.get("variant"))
    quantized = quantize.before_loading(specs, options, dtype)

    def empty_models() -> dict[str, Any]:
        return {name: empty_model(s, dtype) for name, s in specs.items() if s.is_model and s.folder}

    with _parallel_loading(options.parallel_loading, specs), fitting(empty_models, device):
        passed |= _load_components(specs, options, dtype, device, quantized=quantized)
        if is_modular:
            pipe.update_components(**{name: c for name, c in passed.items() if c is not None})
        elif from_file:
            if not hasattr(kind, "from_single_file"):
                raise ConfigError(f"model: {kind.__name__} cannot be loaded from a single file")
            passed["config"] = str(folder)
            pipe = kind.from_single_file(options.model, dtype=dtype, **kwargs | passed)
        else:
            if left := {name: each for name, each in quantized.items() if not specs[name].model}:
                passed["quantization_config"] = PipelineQuantizationConfig(quant_mapping=left)
            pipe = kind.from_pretrained(str(folder), dtype=dtype, **kwargs | passed)
    apply_settings(pipe, options, modules)
    return pipe


def _load_components(
    specs: dict[str, ComponentSpec],
    options: LoadingOptions,
    dtype: torch.dtype,
    device: torch.device,
    *,
    quantized: dict[str, Any],
) -> dict[str, Any]:
    """Load each component that the pipeline will not load by itself."""
    loaded: dict[str, Any] = {}
    for key, spec in specs.items():
        given = options.sources.get(key)
        kwargs = {"dtype": getattr(torch, given.dtype) if given and given.dtype else dtype}
        if options.load_format == "dummy" and spec.is_model:
            loaded[key] = random_model(key, spec, kwargs["dtype"], device)
        elif spec.model:
            kwargs |= {"quantization_config": quantized[key]} if key in quantized else {}
            loaded[key] = spec.load(**kwargs) if spec.is_model else spec.load()
    for name, listed in options.components.items():
        if isinstance(listed, list):
            several = [loaded.pop(key) for key, _ in options.sources_of(name)]
            # Most pipelines would wrap a list of ControlNets by themselves, but not all.
            wrapper = type(several[0]).__name__.replace("ControlNet", "MultiControlNet")
            wraps = "MultiControlNet" in wrapper and hasattr(diffusers, wrapper)
            loaded[name] = getattr(diffusers, wrapper)(several) if wraps else several
    return loaded


def with_pipeline_class(pipe: Any, name: str) -> Any:
    """Build a pipeline of another class around `pipe`'s components, for `swap_pipeline`.

    diffusers' own `from_pipe` would cast the shared weights, and drop subclassed components."""
    if isinstance(pipe, ModularPipeline):
        raise InvalidRequest("a modular pipeline picks its workflow from each request's inputs")
    kind = find_class("pipeline_class", name, {}, DiffusionPipeline)
    if not any("__call__" in vars(each) for each in kind.__mro__):
        raise InvalidRequest(f"{kind.__name__} has no __call__")
    needed, settings = kind._get_signature_keys(kind)
    loaded = pipe.components
    if missing := [n for n in needed if n not in loaded and n not in kind._optional_components]:
        raise InvalidRequest(
            f"{kind.__name__} needs {', '.join(missing)}, and the stage has {', '.join(loaded)}"
        )
    config = {name: pipe.config[name] for name in settings if name in pipe.config}
    return kind(**{name: loaded.get(name) for name in needed}, **config)


def _infer_config(file: str) -> str:
    """Return the hub repository whose configs fit the names and shapes of a file's weights."""
    weights = load_single_file_checkpoint(file)
    # diffusers takes every file that it does not know for Stable Diffusion 1.5.
    if infer_diffusers_model_type(weights) == "v1" and CHECKPOINT_KEY_NAMES["v1"] not in weights:
        raise ConfigError(
            f"model: diffusers does not recognise the weights in {file}. If they are a whole "
            "pipeline's, name a repository or folder with its configs in `load_kwargs.config`"
        )
    return str(fetch_diffusers_config(weights)["pretrained_model_name_or_path"])


def _pipeline_class(asked: Any, folder: Path, kwargs: dict[str, Any]) -> Any:
    """Return the class that `asked.from_pretrained` would instantiate."""
    index = DiffusionPipeline.load_config(folder)
    code, name = _resolve_custom_pipeline_and_cls(folder, index, kwargs.get("custom_pipeline"))
    if code and asked is not DiffusionPipeline:
        raise ConfigError(f"pipeline_class: has no effect, as diffusers runs the class in {code}")
    keys = ("load_connected_pipeline", "cache_dir", "trust_remote_code")
    given = {key: kwargs[key] for key in keys if key in kwargs}
    revision = kwargs.get("custom_revision")
    return _get_pipeline_class(
        asked, index, custom_pipeline=code, class_name=name, revision=revision, **given
    )


def _parallel_loading(wanted: bool, specs: dict[str, ComponentSpec]) -> AbstractContextManager[Any]:
    """Set diffusers' flag for a while: it reads the environment variable only once, on import."""
    shard_index = "diffusion_pytorch_model*.index*.json"
    folders = (spec.folder for spec in specs.values() if spec.folder and not spec.is_file)
    if wanted and not any(any(folder.glob(shard_index)) for folder in folders):
        raise ConfigError(
            "parallel_loading: has no effect, as none of the model's diffusers components is "
            "in shards; transformers components load in parallel without it"
        )
    enabled = wanted or modeling_utils.HF_ENABLE_PARALLEL_LOADING
    return patch.object(modeling_utils, "HF_ENABLE_PARALLEL_LOADING", enabled)
