"""The function stages of `voice_chat`."""

import json
import re
from pathlib import Path

import numpy as np

from omnistage import Audio, ConfigError, InvalidRequest

VOICES = "rhasspy/piper-voices"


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
        words = re.sub(r"[\[\]*#`_]", " ", text)  # Markdown is not speech, and [[ starts phonemes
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


def question(typed: str | None = None, heard: str | None = None) -> str | None:
    """Join what was typed and heard. Return None if the writer has its own `messages` instead."""
    if heard is None:
        return typed
    if not (heard or typed):
        raise InvalidRequest("audio: no speech was heard in it")
    return "\n".join(filter(None, (typed, heard)))


def join(clips: list[Audio]) -> Audio | None:
    return Audio.join(clips) if clips else None
