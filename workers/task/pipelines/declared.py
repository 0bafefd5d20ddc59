"""What our own pipelines declare about their arguments, and the generation settings of a model."""

from collections.abc import Collection
from typing import Any

from transformers import GenerationConfig

from ....transport.errors import unknown
from ...model.checks import parameters

# The arguments of `generate` that a request may give, besides the generation config's settings.
# `custom_generate` must not be among them, because it names code to run.
_GENERATE = {
    *("language", "task", "prompt_ids", "prompt_condition_type", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
    *("speaker_embeddings", "speaker_id", "speaking_rate", "tgt_lang"),
}
# What `generate` takes through `**kwargs`, by model type. A name that ends in an underscore is a
# prefix, which sends any setting to one inner model.
_HIDDEN = {
    "bark": "semantic_ coarse_ fine_temperature min_eos_p",
    "csm": "depth_decoder_",
    "higgs_audio_v2": "ras_win_len ras_win_max_num_repeat",
    "pocket_tts": "num_flow_steps eos_threshold min_frames_before_eos",
    "qwen2_5_omni": "thinker_ talker_ token2wav_num_steps token2wav_guidance_scale",
    "qwen3_omni_moe": "thinker_ talker_",
    "vibevoice": "num_diffusion_steps",
}
# These settings change the form of what `generate` returns, and a pipeline would drop that.
_UNREAD = ("output_", "return_dict_in_generate", "num_return_sequences", "transformers_version")


class Declared:
    """A pipeline of ours. A call takes checked values, with the settings in `generate_kwargs`."""

    needs: tuple[str, ...] = ()
    takes: tuple[str, ...] = ()
    schemas: dict[str, dict[str, Any]]


def generation_settings(model: Any, plain: bool = False) -> set[str]:
    """Return what a request may give to `generate`, or with `plain`, as its own parameters."""
    usual = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    read = {name for name in usual if not name.startswith(_UNREAD)}
    names = (read if plain else usual) | parameters(model.generate) & _GENERATE
    for name in _HIDDEN.get(model.config.model_type, "").split():
        names |= {name + each for each in read} if name.endswith("_") else {name}
    return names


def voice_schema(voices: Collection[str]) -> dict[str, Any]:
    """List the voices, so that the server can tell them from OpenAI's names."""
    return {"examples": [*voices]}


def chosen_voice(voice: Any, voices: Collection[str]) -> str:
    """Return the model's spelling of a voice. Only a listed name gets by, and so never a path."""
    for name in voices:
        if name.lower() == str(voice).lower():
            return name
    raise ValueError(f"voice: {unknown('voice', str(voice), voices)}")


def check_marks(processor: Any, text: str) -> None:
    """Refuse a text with a token that the processor would expect a clip or a picture for."""
    for kind in ("audio", "image", "video"):
        mark = getattr(processor, f"{kind}_token", None)
        if isinstance(mark, str) and mark in text:
            raise ValueError(f"the text has {mark}, which stands for the model's {kind} input")


def cut_short(what: str, setting: str = "max_new_tokens") -> dict[str, Any]:
    """Return the part of a result that `outputs.take_warnings` reads."""
    return {"warnings": [f"the default token limit cut the {what} short; set `{setting}` higher"]}
