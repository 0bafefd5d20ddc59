"""Chooses the transformers class that loads a model, and finds out what the model can do."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ...stages.types.text import TextOptions
from ...transport.errors import ConfigError
from ..model.checks import describe_missing, missing_weights

ENCODER_TOKENS = 4096  # The limit if the config has none. An encoder's memory grows as its square.
_LENGTHS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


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

    media_classes = {
        "AutoModelForMultimodalLM": auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        "AutoModelForImageTextToText": (),  # For remote code. The first has all of these.
    }
    for_media = next((name for name, names in media_classes.items() if loads(name, names)), None)
    if options.vision and not for_media:
        raise ConfigError(f"vision: transformers has no vision-language class for {kind!r}")
    causal = loads("AutoModelForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if for_media and (options.vision or not causal):
        return getattr(transformers, for_media)
    # BART's decoder alone is a causal LM, and its config then says so.
    whole = config.get("is_encoder_decoder", not own)
    seq2seq = loads("AutoModelForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    if seq2seq and (whole or not causal):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def thinker_kwargs(source: str, config: dict[str, Any], hub: dict[str, Any], eos: Any) -> Any:
    """Return the arguments that load only the thinker of an omni model, which writes its text.

    The checkpoint's generation config is for the whole model, and names no end token."""
    if "thinker_config" not in config:
        return {}
    thinker = transformers.AutoConfig.from_pretrained(source, **hub).thinker_config
    generation = transformers.GenerationConfig.from_model_config(thinker)
    generation.eos_token_id = generation.eos_token_id or eos
    return {"config": thinker, "generation_config": generation}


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
