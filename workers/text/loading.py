"""Which of transformers' classes loads a model, and whether it is given images."""

from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from ...stages.types.text import TextOptions
from ...transport.errors import ConfigError


@dataclass
class Vision:
    processor: Any = None
    refusal: str = ""  # why a request cannot have images
    # False for a causal LM that takes images too: its text goes the way of any causal LM's.
    leads: bool = False
    failed: bool = False  # the model has a vision tower, so the refusal is news

    def fail(self, why: str) -> None:
        self.refusal, self.failed = why, True


def model_class(options: TextOptions, hub: dict[str, Any]) -> Any:
    config, _ = transformers.PreTrainedConfig.get_config_dict(options.model, **hub)
    kind, own = config.get("model_type"), config.get("auto_map", {})

    def loads(name: str, names: Any) -> bool:
        return kind in names or (name in own and hub["trust_remote_code"])

    sees = loads("AutoModelForImageTextToText", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    if options.vision and not sees:
        raise ConfigError(f"vision: transformers has no vision-language class for {kind!r}")
    causal = loads("AutoModelForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if options.vision or (sees and not causal):
        return transformers.AutoModelForImageTextToText
    # BART's decoder alone is a causal LM, and its config then says so.
    whole = config.get("is_encoder_decoder", not own)
    paired = loads("AutoModelForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
    if paired and (whole or not causal):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def why_not_a_writer(model: Any, report: dict[str, Any]) -> str:
    """Why the model can only give hidden states; empty if it can write. `report` is the loading
    info of `from_pretrained`, which fills missing weights with random ones."""
    config, name = model.config, type(model).__name__
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if missing:
        lacks = f"the checkpoint lacks {len(missing)} weights of {name}, such as {min(missing)}"
        reader = model.get_encoder() if config.is_encoder_decoder else model.base_model
        read = set(reader.parameters())
        if any(
            k in missing and v in read for k, v in model.named_parameters(remove_duplicate=False)
        ):
            raise ConfigError(f"model: {lacks}")
        return lacks
    masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not config.is_encoder_decoder and (
        (masked and not getattr(config, "is_decoder", True))
        or getattr(config, "use_bidirectional_attention", None) is True
        or getattr(config, "is_causal", None) is False
    ):
        return "it is an encoder, whose tokens attend to later ones"
    return ""


def load_vision(options: TextOptions, hub: dict[str, Any], loader: Any, model: Any) -> Vision:
    leads = loader is transformers.AutoModelForImageTextToText
    own = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    if not leads and type(model).__name__ not in own:
        return Vision(
            refusal=f"{type(model).__name__} reads only text; "
            "if the checkpoint has a vision tower, set `vision: true`"
        )
    vision = Vision(leads=leads)
    try:
        vision.processor = transformers.AutoProcessor.from_pretrained(options.model, **hub)
        if not hasattr(vision.processor, "image_processor"):
            raise OSError("the model has no image processor")
    except Exception as error:  # it may need a package that text does not
        why = f"its processor did not load: {' '.join(str(error).split())}"
        if options.vision:
            raise ConfigError(f"vision: {why}") from error
        vision.processor = None
        vision.fail(why)
    return vision
