"""The stock text-to-audio pipeline, with named and cloned voices.

Stock prompts and decodes only some models in the way that they need. `STYLES` has the rest.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import BatchFeature, DynamicCache, TextToAudioPipeline

from .declared import Declared, check_marks, chosen_voice, cut_short, voice_schema

_LIMITS = ("max_new_tokens", "max_length")
_BARK_TOKENS = 256
_SPEAKER_TAG = r"\[S?(\d+)\]"


class _Script(NamedTuple):
    """What to say, and in which voice."""

    text: str
    voice: str | None
    ref_audio: Any  # Samples at the model's rate, or None.
    ref_text: str


def _turn(role: str, text: str | None = None, audio: Any = None) -> dict[str, Any]:
    parts = {"text": text, "audio": audio}
    content = [{"type": kind, kind: part} for kind, part in parts.items() if part is not None]
    return {"role": role, "content": content}


def _chat(processor: Any, *turns: dict[str, Any]) -> Any:
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([*turns], add_generation_prompt=True, **options)


def _bark(processor: Any, script: _Script) -> Any:
    inputs = processor([script.text], voice_preset=script.voice)
    if (length := inputs["input_ids"].shape[1]) > _BARK_TOKENS:  # The model would drop the rest.
        raise ValueError(f"the text has {length} tokens, and the model reads {_BARK_TOKENS}")
    return inputs


def _csm(processor: Any, script: _Script) -> Any:
    speaker, text = script.voice or "0", script.text
    if tag := re.match(_SPEAKER_TAG, text):
        speaker, text = tag[1], text[tag.end() :]
    if script.ref_audio is None:
        return processor([f"[{speaker}]{text}"], add_special_tokens=True)
    return _chat(processor, _turn(speaker, script.ref_text, script.ref_audio), _turn(speaker, text))


def _dia(processor: Any, script: _Script) -> Any:
    lines = filter(None, (script.ref_text, script.text))
    text = " ".join(line if line.startswith("[") else f"[S1] {line}" for line in lines)
    return processor([text], audio=script.ref_audio, return_tensors="pt")


def _higgs(processor: Any, script: _Script) -> Any:
    turns = [
        _turn("system", "Generate audio following instruction."),
        _turn("scene", "Audio is recorded from a quiet room."),
    ]
    if script.ref_audio is not None:
        turns += [_turn("user", script.ref_text), _turn("assistant", audio=script.ref_audio)]
    return _chat(processor, *turns, _turn("user", script.text))


def _one_turn(role: str) -> Callable[[Any, _Script], Any]:
    return lambda processor, script: _chat(processor, _turn(role, script.text, script.ref_audio))


class _Style(NamedTuple):
    """How one type of model is prompted."""

    prompt: Callable[[Any, _Script], Any] | None = None  # Makes the inputs from the processor.
    reference: tuple[str, ...] = ()  # The arguments that clone a voice.
    speakers: int = 0  # How many numbered voices it has.
    whole_if: str | None = None  # A pattern in texts that must not be split into sentences.


_RECORDING, _TRANSCRIBED = ("ref_audio",), ("ref_audio", "ref_text")
STYLES = {
    "bark": _Style(_bark),
    "csm": _Style(_csm, _TRANSCRIBED, speakers=10, whole_if=_SPEAKER_TAG),
    "dia": _Style(_dia, _TRANSCRIBED, whole_if=_SPEAKER_TAG),
    "gradium_phonon_tts": _Style(_one_turn("user"), _RECORDING),
    "higgs_audio_v2": _Style(_higgs, _TRANSCRIBED),
    "musicgen": _Style(whole_if=""),
    "musicgen_melody": _Style(whole_if=""),
    "pocket_tts": _Style(_one_turn("user"), _RECORDING),
    "vibevoice": _Style(_one_turn("0"), _RECORDING),
}


class Speech(Declared, TextToAudioPipeline):  # type: ignore[misc]
    """Speaks a text with a model of a type in `STYLES`."""

    needs = ("text",)

    def __init__(self, *args: Any, hub: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._style = STYLES[self.model.config.model_type]
        self._cached_voices: dict[str, Path] = {}
        if hasattr(self.processor, "frames_after_eos"):  # Pocket TTS and the models based on it.
            self._cached_voices = _voice_files(self.model.name_or_path, **hub)
            # Its own limit grows with the text.
            self._generation_defaults.pop("max_new_tokens", None)
        presets = getattr(self.processor, "available_voice_presets", ())
        self._voices = [*map(str, range(self._style.speakers)), *presets, *self._cached_voices]
        self.takes = self._style.reference + ("voice",) * bool(self._voices)
        self.schemas = {"voice": voice_schema(self._voices)} if self._voices else {}
        if self._style.whole_if is not None:
            self.schemas["text"] = {"x-whole-if": self._style.whole_if}
        if self._style.reference:
            self.feature_extractor = self.processor.feature_extractor

    def __call__(self, **named: Any) -> dict[str, Any]:
        script, settings = self._script(named), named["generate_kwargs"]
        if self.model.config.model_type == "bark" and "max_new_tokens" in settings:
            # Bark's later models compute their own limits, and fail if they are given one.
            settings.setdefault("semantic_max_new_tokens", settings.pop("max_new_tokens"))
        inputs = self._inputs(script)
        output = self.forward(inputs, forward_params={}, generate_kwargs=settings)
        result = dict(self.postprocess(self._decoded(inputs, output, script)))
        is_limited = any(name.endswith(_LIMITS) for name in settings)
        return result if is_limited else result | self._warning(inputs, output)

    def _script(self, named: dict[str, Any]) -> _Script:
        given = [name for name in self._style.reference if name in named]
        if given and (missing := [name for name in self._style.reference if name not in given]):
            raise ValueError(f"{missing[0]}: this model needs it beside `{given[0]}`")
        if not named["text"].strip():
            raise ValueError("text: it is empty")
        voice = chosen_voice(named["voice"], self._voices) if "voice" in named else None
        if given and voice in self._cached_voices:
            raise ValueError("voice: cannot go with `ref_audio`")
        script = _Script(named["text"], voice, named.get("ref_audio"), named.get("ref_text", ""))
        check_marks(self.processor, script.ref_text + script.text)
        return script

    def _inputs(self, script: _Script) -> Any:
        if not self._style.prompt:
            return self.preprocess(script.text)
        inputs = self._style.prompt(self.processor, script)
        inputs = dict(inputs.to(self.model.dtype) if isinstance(inputs, BatchFeature) else inputs)
        if "history_prompt" in inputs:  # A pipeline moves only plain mappings to its device.
            inputs["history_prompt"] = dict(inputs["history_prompt"])
        if script.voice in self._cached_voices:
            inputs["cache"] = self._cache(self._cached_voices[script.voice])
        return inputs

    def _cache(self, file: Path) -> DynamicCache:
        """Load a voice that is stored as the keys and values of its recording."""
        stored = {k: v.to(self.device, self.model.dtype) for k, v in load_file(file).items()}
        layers = range(self.model.config.num_hidden_layers)
        pairs = [(stored[f"layers.{i}.keys"], stored[f"layers.{i}.values"]) for i in layers]
        return DynamicCache(pairs, config=self.model.config)

    def _decoded(self, inputs: Any, output: Any, script: _Script) -> Any:
        """Decode the outputs that stock's `postprocess` does not know, and pass the rest on."""
        if not isinstance(output, dict):
            return output
        if "audio_latents" in output:
            return self.processor.decode(output["audio_latents"], output["audio_latents_mask"])
        if "audio_sequences" in output:
            return self.processor.decode(output["audio_sequences"])
        if script.ref_audio is not None and "decoder_attention_mask" in inputs:
            skipped = self.processor.get_audio_prompt_len(inputs["decoder_attention_mask"])
            return self.processor.decode(output["sequences"], audio_prompt_len=skipped)
        if any(clip is None for clip in output.get("audio", ())):
            raise ValueError("the model made no sound for this text")
        return output

    def _warning(self, inputs: Any, output: Any) -> dict[str, Any]:
        """Return a warning if the speech ended at the checkpoint's or the pipeline's limit."""
        config = self.model.generation_config
        if semantic := getattr(config, "semantic_config", None):  # Bark returns only the sound.
            tokens = output.shape[-1] / self.sampling_rate * semantic.get("semantic_rate_hz", 49.9)
            is_cut = tokens + 1 >= semantic.get("max_new_tokens", 768)
            return cut_short("speech", "semantic_max_new_tokens") if is_cut else {}
        tokens = output.get("sequences") if isinstance(output, dict) else None
        if not isinstance(tokens, torch.Tensor) or tokens.is_floating_point():
            return {}  # Music has no end of its own.
        # Some models return the prompt too. Codes with several codebooks come without it.
        made = tokens.shape[1] - (inputs["input_ids"].shape[1] if tokens.ndim == 2 else 0)
        prompt = 0 if self.model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        limits = self._prepare_generate_kwargs({})
        most = limits.get("max_new_tokens") or config.max_new_tokens
        most = most or (config.max_length and config.max_length - prompt)
        return cut_short("speech") if most and made >= most else {}


def _voice_files(source: str, subfolder: str, **hub: Any) -> dict[str, Path]:
    """Return the voices that a checkpoint ships, by name."""
    pattern = Path(subfolder, "voices/*.safetensors").as_posix()
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=pattern, **hub)
    return {file.stem: file for file in sorted(Path(source).glob(pattern))}
