"""The function stages of `voice_chat`."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from omnistage import Audio, ConfigError, InvalidRequest

VOICES = "rhasspy/piper-voices"
Messages = list[dict[str, Any]]


class Voice:
    """Speaks a text with a Piper voice."""

    def __init__(self, voice: str, threads: int = 0) -> None:
        """`voice` is a name among `VOICES`, or the path of an .onnx file beside its .onnx.json."""
        try:
            import onnxruntime
            from piper import PiperConfig, PiperVoice
        except ImportError as error:
            raise ConfigError(f"{error}: pip install 'omnistage[piper]'") from None
        model, config = _files(voice)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Between sentences, its threads would spin on the cores that the writer needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._voice = PiperVoice(
            onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]),
            PiperConfig.from_dict(json.loads(Path(config).read_bytes())),
        )
        self("Ready.")

    def __call__(self, text: str, speed: float = 1, steady: bool = False) -> Audio:
        """Speak `text`. Piper takes no seed, so `steady` turns its noise off to make it repeat."""
        from piper import SynthesisConfig

        if not isinstance(speed, int | float) or not 0.25 <= speed <= 4:
            raise InvalidRequest(f"speed: expected a number from 0.25 to 4, got {speed!r}")
        noise = 0 if steady else None
        how = SynthesisConfig(None, self._voice.config.length_scale / speed, noise, noise)
        words = re.sub(r"[\[\]]", " ", text)  # To Piper, [[ starts phonemes.
        parts = [chunk.audio_float_array for chunk in self._voice.synthesize(words, how)]
        return Audio(np.concatenate([[], *parts]), self._voice.config.sample_rate)


def _files(voice: str) -> list[str]:
    """Return the paths of a voice's model and config, which may have to be downloaded."""
    from huggingface_hub import hf_hub_download

    if voice.endswith(".onnx"):
        return [voice, f"{voice}.json"]
    if not (parts := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice)):
        raise ConfigError(f"voice: {voice!r} is no .onnx file, or name like en_US-john-medium")
    locale, language, name, quality = parts.groups()
    stem = f"{language}/{locale}/{name}/{quality}/{voice}"
    return [hf_hub_download(VOICES, stem + suffix) for suffix in (".onnx", ".onnx.json")]


def has_sound(audio: Any = None, messages: Messages | None = None) -> bool:
    """Return whether the listener has anything to transcribe."""
    if not isinstance(messages or [], list) or not all(isinstance(m, dict) for m in messages or ()):
        raise InvalidRequest("`messages` and `history` are each a list of mappings")
    contents = (message.get("content") for message in messages or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = (str(part.get("type")) for part in parts if isinstance(part, dict))
    return audio is not None or any("audio" in kind for kind in kinds)


def question(
    typed: str | None = None,
    history: Messages | None = None,
    messages: Messages | None = None,
    heard: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the writer's inputs. `heard` is the listener's result, if there was any sound."""
    heard = heard or {}
    if messages:
        # A chat request also gives the text of its last message as `prompt`.
        if history or "text" in heard or typed not in (None, messages[-1].get("content")):
            raise InvalidRequest("messages: cannot go with `prompt`, `audio` or `history`")
        written = heard.get("messages", messages)
        if messages[-1].get("content") and not written[-1].get("content"):
            raise InvalidRequest("messages: no speech was heard in the last one")
        return {"messages": written}
    if "text" in heard:
        typed = "\n".join(filter(None, (typed, heard["text"].strip())))
        if not typed:
            raise InvalidRequest("audio: no speech was heard in it")
    return {"prompt": typed} | ({"history": heard.get("messages", history)} if history else {})


def join(clips: list[Audio]) -> Audio | None:
    return Audio.join(clips) if clips else None
