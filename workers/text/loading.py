"""Chooses the transformers class that loads a model, and finds out what the model can do."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ...stages.types.text import TextOptions
from ...transport.errors import ConfigError
from ..model.checks import describe_missing, missing_weights

ENCODER_TOKENS = 4096  # The limit if the config has none. An encoder's memory grows as its square.
_LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


@dataclass
class Vision:
    """Whether a model takes images, and the processor that prepares them."""

    processor: Any = None
    refusal: str = ""  # Why a request cannot have images.
    # True if the model was loaded as a vision-language model. A causal LM that also takes images
    # treats a text prompt as any causal LM does.
    primary: bool = False
    failed: bool = False  # The model has a vision tower, so `health()` reports the refusal.

    def disable(self, why: str) -> None:
        self.refusal, self.failed = why, True


def located(model: str, load_kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the hub id or folder that transformers' loaders take, and their `gguf_file`."""
    source, file = os.path.split(model) if os.path.isfile(model) else (model, None)
    if not (file := file or load_kwargs.get("gguf_file")):
        return source, {}
    if importlib.util.find_spec("gguf") is None:
        raise ConfigError("model: a GGUF file needs the package gguf: pip install gguf")
    return source, {"gguf_file": file}


@contextmanager
def naming_bad_gguf(load_kwargs: dict[str, Any]) -> Iterator[None]:
    """Name the file, since numpy's own error for one that is cut short is about an array."""
    try:
        yield
    except ValueError as error:
        if not (file := load_kwargs.get("gguf_file")):
            raise
        problem = f"transformers cannot read {file}; is it a whole GGUF file? {error}"
        raise ConfigError(f"model: {problem}") from error


def model_class(options: TextOptions, config: dict[str, Any], trusts_code: bool) -> Any:
    """Return the `AutoModelFor...` class that suits the checkpoint and the `vision` option."""
    kind, own = config.get("model_type"), config.get("auto_map", {})

    def loads(name: str, names: Any) -> bool:
        return kind in names or (name in own and trusts_code)

    takes_images = loads(
        "AutoModelForImageTextToText", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    if options.vision and not takes_images:
        raise ConfigError(f"vision: transformers has no vision-language class for {kind!r}")
    causal = loads("AutoModelForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if options.vision or (takes_images and not causal):
        return transformers.AutoModelForImageTextToText
    # BART's decoder alone is a causal LM, and its config then says so.
    whole = config.get("is_encoder_decoder", not own)
    seq2seq = loads("AutoModelForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    if seq2seq and (whole or not causal):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def max_length(config: Any, options: TextOptions) -> int:
    """Return the most tokens in a request: `max_model_len`, or else the model's own limit."""
    text = config.get_text_config()
    longest = next(filter(None, (getattr(text, name, None) for name in _LENGTHS)), 0)
    if 0 < longest < (options.max_model_len or 0):
        raise ConfigError(f"max_model_len: the model reads at most {longest} tokens")
    unbounded = ENCODER_TOKENS if config.is_encoder_decoder else 2**20
    return options.max_model_len or (longest if longest > 0 else unbounded)  # XLNet states -1.


def why_it_cannot_generate(model: Any, loading_info: dict[str, Any]) -> str:
    """Return why the model can only give hidden states, or "" if it can generate.

    Raises if even the hidden states would come from random weights."""
    config = model.config
    if missing := missing_weights(loading_info):
        body = model.get_encoder() if config.is_encoder_decoder else model.base_model
        weights = model.named_parameters(remove_duplicate=False)
        if {weight for name, weight in weights if name in missing} & set(body.parameters()):
            raise ConfigError(f"model: {describe_missing(model, missing)}")
        return describe_missing(model, missing)
    masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not config.is_encoder_decoder and (
        (masked and not getattr(config, "is_decoder", True))
        or getattr(config, "use_bidirectional_attention", None) is True
        or getattr(config, "is_causal", None) is False
    ):
        return "it is an encoder, whose tokens attend to later ones"
    return ""


def load_vision(options: TextOptions, hub: dict[str, Any], loader: Any, model: Any) -> Vision:
    """Load the image processor. Without `vision: true`, a failure only turns images off."""
    primary = loader is transformers.AutoModelForImageTextToText
    own = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    if not primary and type(model).__name__ not in own:
        return Vision(
            refusal=f"{type(model).__name__} reads only text; "
            "if the checkpoint has a vision tower, set `vision: true`"
        )
    vision = Vision(primary=primary)
    try:
        vision.processor = transformers.AutoProcessor.from_pretrained(options.model, **hub)
        if not hasattr(vision.processor, "image_processor"):
            raise OSError("the model has no image processor")
    except Exception as error:  # The processor may need a package that text does not.
        why = f"its processor did not load: {' '.join(str(error).split())}"
        if options.vision:
            raise ConfigError(f"vision: {why}") from error
        vision.processor = None
        vision.disable(why)
    return vision
