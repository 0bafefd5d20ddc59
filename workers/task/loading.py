"""Loads a task pipeline, and refuses a model that would run on random weights.

transformers only logs that a checkpoint lacks weights, and then gives plausible nonsense.
"""

import re
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, pipeline
from transformers.models.auto import modeling_auto, processing_auto

from ...stages.types.task import task_of
from ...transport.errors import ConfigError
from ..model import processors
from ..model.checks import describe_missing, missing_weights
from .pipelines.omni import Painting, Talking
from .pipelines.speech import STYLES, Speech
from .pipelines.transcriber import Transcriber

_ANSWERING = {"janus": Painting, "qwen2_5_omni": Talking, "qwen3_omni_moe": Talking}
_PIPELINE_KEYS = ("revision", "token", "trust_remote_code")  # `pipeline` takes these itself.
_HUB_KEYS = ("revision", "token", "cache_dir")
_TRAINING_ONLY = re.compile(r"masked_spec_embed$|mask_token$")
_POOLER = re.compile(r"(^|\.)pooler\.")


def inferred_task(config: dict[str, Any]) -> str:
    """Return the task that the class in a model's config.json was trained for."""
    (name, *_) = config.get("architectures") or ["this model"]
    if task := task_of(config):
        return task
    for task, classes in (
        ("text-to-audio", modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES),
        ("automatic-speech-recognition", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    ):
        if name in classes.values():
            return task
    if name.endswith("Model") and "LMHead" not in name and "vocab_size" in config:
        return "feature-extraction"
    raise ConfigError(f"task: cannot be inferred for {name}; set the stage's `task`")


def load_pipeline(
    task: Any, source: str, load_kwargs: dict[str, Any], *, device: Any, dtype: Any
) -> Any:
    """Build the stock pipeline, or one of ours for a model that needs it."""
    rest, dtype = dict(load_kwargs), dtype or "auto"
    own: dict[str, Any] = {k: rest.pop(k) for k in _PIPELINE_KEYS if k in rest}
    hub = {key: value for key, value in load_kwargs.items() if key in _HUB_KEYS}
    if rest.pop("local_files_only", False):  # The hub refuses, and `pipeline` cannot take this.
        source = snapshot_download(source, allow_patterns=[], local_files_only=True, **hub)
    hub["subfolder"] = load_kwargs.get("subfolder") or ""
    device = None if "device_map" in rest else device
    kind = PreTrainedConfig.get_config_dict(source, **hub)[0].get("model_type", "")
    if ours := _own_pipeline(task, kind):
        processor = load_processor(kind, source, hub)
        model = _auto_class(kind).from_pretrained(source, dtype=dtype, **load_kwargs)
        return ours(model.to(device) if device else model, processor)
    if task == "text-to-audio" and kind in STYLES:
        own |= {"pipeline_class": Speech, "hub": hub}
        if STYLES[kind].prompt:  # `pipeline` would hide why the processor does not load.
            own["processor"] = load_processor(kind, source, hub)
    return pipeline(task, source, device=device, dtype=dtype, model_kwargs=rest, **own)


def _own_pipeline(task: str, kind: str) -> Any:
    """Return the class that replaces the stock pipeline for this type of model, or None."""
    if task == "automatic-speech-recognition":
        is_prompted = hasattr(_processor_class(kind), "apply_transcription_request")
        return Transcriber if is_prompted else None
    return _ANSWERING.get(kind) if task == "any-to-any" else None


def _auto_class(kind: str) -> Any:
    if kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return modeling_auto.AutoModelForMultimodalLM
    if kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return modeling_auto.AutoModelForSpeechSeq2Seq
    return modeling_auto.AutoModelForSeq2SeqLM


def _processor_class(kind: str) -> Any:
    return getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES.get(kind) or "", None)


def load_processor(kind: str, source: str, hub: dict[str, Any]) -> Any:
    """Load a model's processor, or say which package it lacks."""
    try:
        if kind == "voxtral":  # Its tokenizer would load without them, and then fail each request.
            transformers.utils.requires_backends(
                _processor_class(kind), ["mistral-common", "soundfile"]
            )
        return processors.load_processor(source, hub)
    except ImportError as error:
        raise ConfigError(f"model: {' '.join(str(error).split())}") from None


def check_head(model: Any, saved: list[str], task: str) -> None:
    """Refuse a head that is not among the checkpoint's `saved` classes, even if its weights fit."""
    head = type(model).__name__.rpartition("For")[2]
    if saved and head.endswith(("Classification", "CTC")) and head not in " ".join(saved):
        raise ConfigError(f"task: the model is a {saved[0]}, which was not trained for {task}")


def check_weights(
    model: Any, source: str, load_kwargs: dict[str, Any], task: str, *, option: str = "task"
) -> bool:
    """Refuse a checkpoint that lacks weights which `task` reads. The error names `option`.

    Returns whether the model's pooler is random, which matters only to a request that uses it."""
    # A pipeline drops the loading report, so getting one takes a second load. This flag on the
    # weights spares most models that.
    unsure = {n for n, w in model.named_parameters() if not getattr(w, "_is_hf_initialized", False)}
    unsure = {name for name in unsure if not _TRAINING_ONLY.search(name)}
    pooler = set(filter(_POOLER.search, unsure)) if task.endswith("feature-extraction") else set()
    if unsure <= pooler:
        return bool(pooler)
    placing = ("device_map", "max_memory", "quantization_config")
    plain = {key: value for key, value in load_kwargs.items() if key not in placing}
    _, report = type(model).from_pretrained(source, output_loading_info=True, **plain)
    random = unsure & missing_weights(report)
    if missing := random - pooler:
        raise ConfigError(f"{option}: for {task}, {describe_missing(model, missing)}")
    return bool(random)
