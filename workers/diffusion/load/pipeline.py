"""Loads a stock pipeline."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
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
from safetensors import safe_open

from ....stages.types.diffusion_loading import Component, LoadingOptions
from ....transport.errors import ConfigError, unknown
from . import quantize
from .components import (
    HUB_KEYS,
    Part,
    configs_of,
    find_class,
    given_part,
    listed_part,
    load_part,
)
from .dummy import random_model
from .settings import apply_settings

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def load_pipe(
    options: LoadingOptions, dtype: torch.dtype | None, device: torch.device, kwargs: Any
) -> Any:
    """With its weights on `device`, which is the CPU for a stage that offloads them."""
    own = {"variant": options.variant, "trust_remote_code": options.trust_remote_code}
    kwargs = kwargs | {key: value for key, value in own.items() if value is not None}
    modules: dict[str, Any] = {}
    try:
        pipe = _load(options, dtype, device, kwargs, modules)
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
    apply_settings(pipe, options, modules)
    quantize.after_loading(pipe, options, device)
    return pipe if "device_map" in kwargs else pipe.to(device)


def _load(
    options: LoadingOptions,
    dtype: torch.dtype | None,
    device: torch.device,
    kwargs: dict[str, Any],
    modules: dict[str, Any],
) -> Any:
    kind = DiffusionPipeline
    if options.pipeline_class:
        kind = find_class("pipeline_class", options.pipeline_class, modules, DiffusionPipeline)
    from_file, dummy = os.path.isfile(options.model), options.load_format == "dummy"
    home = (kwargs.get("config") or _inferred_config(options.model)) if from_file else options.model
    if from_file or dummy or os.path.isdir(home):
        folder = configs_of(home, kwargs)
    else:  # without the weights of what is dropped or replaced
        folder = Path(kind.download(home, **kwargs, **dict.fromkeys(options.components)))
    kind = _pipeline_class(kind, folder, kwargs)
    parts = _parts(options, kind, home, folder, kwargs, modules)
    if dummy:
        dtype = dtype or torch.bfloat16
    elif dtype is None:
        dtype = checkpoint_dtype(
            Path(options.model) if from_file else folder, kwargs.get("variant")
        )
    quantized = quantize.while_loading(parts, options, dtype)

    with _shards_in_parallel(options.parallel_loading, parts):
        passed: dict[str, Any] = dict.fromkeys(options.components)
        for name, part in parts.items():
            given = options.components.get(name)
            if given and given.dtype and not part.is_model:
                raise ConfigError(f"components.{name}.dtype: {part.kind.__name__} has no weights")
            own_dtype = getattr(torch, given.dtype) if given and given.dtype else dtype
            if dummy and part.is_model:
                assert part.folder is not None
                passed[name] = random_model(name, part.kind, part.folder, own_dtype, device)
            elif given:
                more = {"quantization_config": quantized.pop(name)} if name in quantized else {}
                if part.is_model and given.model is None and kwargs.get("variant"):
                    more["variant"] = kwargs["variant"]
                passed[name] = load_part(part, own_dtype, **more)
        if from_file:
            if not hasattr(kind, "from_single_file"):
                raise ConfigError(f"model: {kind.__name__} cannot be loaded from a single file")
            passed["config"] = str(folder)
            return kind.from_single_file(options.model, dtype=dtype, **kwargs | passed)
        if quantized:
            passed["quantization_config"] = PipelineQuantizationConfig(quant_mapping=quantized)
        return kind.from_pretrained(str(folder), dtype=dtype, **kwargs | passed)


def _inferred_config(file: str) -> str:
    """The hub repository whose configs fit this file, by the names and shapes of its weights."""
    weights = load_single_file_checkpoint(file)
    # diffusers takes every file that it does not know for Stable Diffusion 1.5.
    if infer_diffusers_model_type(weights) == "v1" and CHECKPOINT_KEY_NAMES["v1"] not in weights:
        raise ConfigError(
            f"model: diffusers does not recognise the weights in {file}. If they are a whole "
            "pipeline's, name a repository or folder with its configs in `load_kwargs.config`"
        )
    return str(fetch_diffusers_config(weights)["pretrained_model_name_or_path"])


def _pipeline_class(asked: Any, folder: Path, kwargs: dict[str, Any]) -> Any:
    """The class that `from_pretrained` would pick."""
    index = DiffusionPipeline.load_config(folder)
    code, name = _resolve_custom_pipeline_and_cls(folder, index, kwargs.get("custom_pipeline"))
    if code and asked is not DiffusionPipeline:
        raise ConfigError(f"pipeline_class: has no effect, as diffusers runs the class in {code}")
    return _get_pipeline_class(
        asked,
        index,
        load_connected_pipeline=kwargs.get("load_connected_pipeline", False),
        custom_pipeline=code,
        class_name=name,
        cache_dir=kwargs.get("cache_dir"),
        revision=kwargs.get("custom_revision"),
        trust_remote_code=kwargs.get("trust_remote_code", False),
    )


def _parts(
    options: LoadingOptions,
    kind: Any,
    home: str,
    folder: Path,
    kwargs: dict[str, Any],
    modules: dict[str, Any],
) -> dict[str, Part]:
    """Every component that the pipeline will have."""
    names, _ = kind._get_signature_keys(kind)
    for name in options.components:
        if name not in names:
            problem = unknown("component", name, names)
            raise ConfigError(
                f"components.{name}: for {kind.__name__}, {problem} "
                "(another `pipeline_class` may take it)"
            )
    trusted = kwargs.get("trust_remote_code", False)
    own = Component(home, load_kwargs={key: kwargs[key] for key in HUB_KEYS if key in kwargs})
    parts = {}
    for name in names:
        if given := options.components.get(name):
            parts[name] = given_part(name, given, own, trusted, modules)
        elif name in options.components or name in kwargs:
            continue
        elif listed := listed_part(name, folder, trusted):
            parts[name] = listed
        elif options.pipeline_class and name not in kind._optional_components:
            raise ConfigError(f"components: {kind.__name__} needs {name!r}, which {home} lacks")
    return parts


@contextmanager
def _shards_in_parallel(wanted: bool, parts: dict[str, Part]) -> Iterator[None]:
    """diffusers reads its environment variable once, on import. transformers needs no asking."""
    shards = "diffusion_pytorch_model*.index*.json"
    folders = (part.folder for part in parts.values() if part.folder and not part.file)
    if wanted and not any(any(folder.glob(shards)) for folder in folders):
        raise ConfigError(
            "parallel_loading: has no effect, as none of the model's diffusers components is "
            "in shards; transformers components load in parallel without it"
        )
    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    modeling_utils.HF_ENABLE_PARALLEL_LOADING = wanted or before
    try:
        yield
    finally:
        modeling_utils.HF_ENABLE_PARALLEL_LOADING = before


def checkpoint_dtype(model: Path, variant: str | None) -> torch.dtype:
    """The commonest dtype in the largest weight file; diffusers itself has no "auto". Quantized
    weights and their scales say nothing of the dtype to compute in."""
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
