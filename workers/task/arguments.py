"""Checks a request's values, converts them to a task pipeline's arguments, and makes the call.

A pipeline would fetch or open a string that it is given for a picture or a clip, so the checks let
no such string reach it.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ...stages.options.schemas import schema_of
from ...stages.types.task import TASKS
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.audio import Audio
from ...transport.values.media import as_input
from ..model.checks import parameters
from ..model.copies import private_copies
from . import whisper
from .long_clips import WINDOW_S, transcribe_in_windows
from .pipelines.declared import Declared, generation_settings
from .silence import is_silent

REFERENCE_S = (0.1, 30)  # The shortest and the longest recording to clone a voice from.
# These pipelines always truncate a long text, so the engine applies their `truncation` argument.
TRUNCATING = ("token-classification", "zero-shot-classification")
SPEECH = "automatic-speech-recognition"
# Each input's class, and the words for it in an error.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("text", "text_pair", "question", "query", "ref_text"), (str, "a string")),
    **dict.fromkeys(("table", "questions"), (dict, "a mapping")),
    "image": (Image.Image, "a PIL image"),
    **dict.fromkeys(
        ("audio", "ref_audio"), (Audio | bytes, "an omnistage.Audio or a file's bytes")
    ),
}
_GENERATING = (SPEECH, "any-to-any", "image-text-to-text", "text-generation", "text-to-audio")
_SETTINGS = ("forward_params", "generate_kwargs")
_EXAMPLE_TEXTS = ("Good morning.", "The ferry leaves at noon, and it is back before dark.")


class Arguments:
    """Knows which arguments one pipeline takes, and in what form."""

    def __init__(self, task: str, pipeline: Any) -> None:
        self._task = task
        self._pipeline = pipeline
        self._is_ours = isinstance(pipeline, Declared)
        model = pipeline.model
        generation = generation_settings(model) if model.can_generate() else set()
        self._needs = [*pipeline.needs] if self._is_ours else TASKS[task].needs.split()
        names = {*self._needs, *(pipeline.takes if self._is_ours else TASKS[task].takes.split())}
        self._plain: set[str] = set()  # The settings that must be moved into `generate_kwargs`.
        if not generation:
            names -= {"generate_kwargs", "return_language"}
        elif self._is_ours or task == "text-to-audio":
            self._plain = generation_settings(model, plain=True) - names
            names |= self._plain | set(_SETTINGS if task == "text-to-audio" else _SETTINGS[1:])
        elif task in (SPEECH, "text-generation"):
            names |= generation
        if getattr(pipeline, "type", None) == "seq2seq":  # Of these, only Whisper tells the time.
            names -= {"return_timestamps", "return_language"}
        self._is_whisper = getattr(pipeline, "type", None) == "seq2seq_whisper"
        names |= {"prompt", "return_segments"} if self._is_whisper else set()
        names |= {"messages"} if task == SPEECH else set()
        names |= {"seed", "prompt"} if "text" in names else {"seed"}
        self.signature = Signature(frozenset(names), frozenset(self._needs))
        self.schemas = {name: schema_of(kind) for name, (kind, _) in _TYPES.items()}
        if self._is_whisper:
            translates = getattr(model.generation_config, "is_multilingual", False)
            self.schemas["task"] = {"enum": ["transcribe", "translate"][: 1 + translates]}
            self.schemas |= {"prompt": schema_of(str), "return_segments": schema_of(bool)}
        for name, schema in pipeline.schemas.items() if self._is_ours else ():
            self.schemas[name] = self.schemas.get(name, {}) | schema
        tokenizing = parameters(pipeline.tokenizer.__call__) if pipeline.tokenizer else set()
        processing = getattr(getattr(pipeline, "image_processor", None), "valid_kwargs", None)
        # The arguments that are mappings, with the keys that each may have.
        self._inner_names = {
            "generate_kwargs": generation,
            "forward_params": generation or parameters(model.forward),
            "tokenize_kwargs": tokenizing,
            "tokenizer_kwargs": tokenizing,
            "image_processor_kwargs": set(getattr(processing, "__annotations__", ())),
        }

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return a request's values in the pipeline's form, or raise `InvalidRequest`."""
        alias = "text" if "text" in self.signature.names else "prompt"
        named = {alias if name == "prompt" else name: value for name, value in given.items()}
        try:
            for name, value in named.items():
                named[name] = self._value(name, value)
        except ValueError as refusal:
            raise InvalidRequest(f"{name}: {refusal}") from None
        return named

    def examples(self) -> list[dict[str, Any]]:
        """Return two `checked` requests of unlike lengths if the model generates, or else none."""
        if self._task not in _GENERATING or not self._pipeline.model.can_generate():
            return []
        needs = self._needs or ["text"]
        examples = []
        for seconds, text in enumerate(_EXAMPLE_TEXTS, 1):
            time = np.linspace(0, seconds, 16_000 * seconds)
            chirp = Audio(0.3 * np.sin(1000 * time * (seconds + time)), 16_000)
            picture = Image.radial_gradient("L").rotate(20 * seconds).convert("RGB")
            known = {"text": text, "audio": chirp, "image": picture, "language": "en"}
            if known.keys() >= {*needs}:
                examples.append(self.checked({name: known[name] for name in needs}))
        return examples

    def is_long(self, named: dict[str, Any]) -> bool:
        """Return whether the request has a clip of more than one window, and gives no chunking."""
        if self._task != SPEECH or named.get("chunk_length_s"):
            return False
        return bool(len(named["audio"]) > WINDOW_S * self._pipeline.feature_extractor.sampling_rate)

    def is_silent(self, named: dict[str, Any]) -> bool:
        """Return whether a transcript must be blanked. Whisper judges each window by itself."""
        if self._task != SPEECH or self._is_whisper:
            return False
        return is_silent(named["audio"], self._pipeline.feature_extractor.sampling_rate)

    def for_a_long_clip(self) -> dict[str, Any]:
        """Return the arguments to add for a long clip.

        Without them, Whisper refuses it, and a CTC model's cost grows with its length squared."""
        if self._is_whisper:
            return {"return_timestamps": True}
        return {"chunk_length_s": WINDOW_S} if self._pipeline.type.startswith("ctc") else {}

    def call(self, named: dict[str, Any]) -> Any:
        """Call a private copy of the pipeline with `checked` values."""
        # A CTC model's beam search `decoder` holds a language model, which is too large to copy.
        own, *_ = private_copies(self._pipeline, type(getattr(self._pipeline, "decoder", None)))
        # Pipelines write into the mappings that they are given.
        rest = {name: dict(v) if name in self._inner_names else v for name, v in named.items()}
        if self._plain:
            plain = {name: rest.pop(name) for name in self._plain & rest.keys()}
            forward_params, generate_kwargs = (rest.pop(name, {}) for name in _SETTINGS)
            rest["generate_kwargs"] = forward_params | generate_kwargs | plain
        if self._is_ours:
            return own(**rest)
        first: Any = rest.pop(self._needs[0])
        if self._task in TRUNCATING:
            rest.pop("truncation", None)
        if "text_pair" in rest:
            first = {"text": first, "text_pair": rest.pop("text_pair")}
        if "questions" in rest:
            first = {"state": first, "questions": rest.pop("questions")}
        if "image" in rest:
            rest["images"] = rest.pop("image")
        if self.is_long(named) and own.type == "seq2seq":
            rate = own.feature_extractor.sampling_rate
            return transcribe_in_windows(partial(own, **rest), named["audio"], rate)
        return whisper.transcribe(own, first, rest) if self._is_whisper else own(first, **rest)

    def _value(self, name: str, value: Any) -> Any:
        """Convert one value, or raise `ValueError` with the reason."""
        kind, wanted = (dict, "a mapping") if name in self._inner_names else (object, "")
        is_hint = name == "prompt" and self._is_whisper
        kind, wanted = _TYPES.get("text" if is_hint else name, (kind, wanted))
        if not isinstance(value, kind):
            hint = "; take one item, or map over them with `each`" * isinstance(value, list)
            raise ValueError(f"expected {wanted}, got {type(value).__name__}{hint}")
        if name in self._inner_names:
            if stray := [key for key in value if key not in self._inner_names[name]]:
                raise ValueError(unknown("key", stray[0], self._inner_names[name]))
            return dict(value)
        if name in ("audio", "ref_audio"):
            return self._samples(value, *REFERENCE_S if name == "ref_audio" else ())
        if name == "messages":
            if not _is_list_of(dict, value):
                raise ValueError("expected a list of mappings")
            return [self._message(message) for message in value]
        if name in ("images", "video"):
            if not _is_list_of(Image.Image, value):
                raise ValueError("expected a list of PIL images")
            return np.stack(as_input(name, value)) if name == "video" else as_input(name, value)
        if name == "image":
            return as_input(name, value)
        if name == "candidate_labels":
            if isinstance(value, str):  # Some pipelines would take each letter for a label.
                value = [label.strip() for label in value.split(",") if label.strip()]
            if not _is_list_of(str, value):
                raise ValueError("expected a list of strings")
        return value

    def _samples(self, value: Audio | bytes, least: float = 0, most: float = math.inf) -> Any:
        clip = Audio.read(value, most) if isinstance(value, bytes) else value
        extractor = self._pipeline.feature_extractor
        if extractor is None or not clip.seconds:
            raise ValueError("it has no samples" if extractor else "the model takes none")
        if not least <= clip.seconds <= most:
            raise ValueError(f"it has {clip.seconds:.2f} s; expected {least} to {most} s")
        return clip.mono(extractor.sampling_rate)

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Rebuild a message from its known keys, as a processor would open a `url` or a `path`."""
        role, content = message.get("role"), message.get("content", ())
        content = "" if content is None else content  # An answer in sound alone has no text.
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if role not in ("system", "user", "assistant") or not _is_list_of(dict, content):
            raise ValueError("each needs a `content`, and the `role` system, user or assistant")
        parts = []
        for part in content or ():
            if (kind := part.get("type")) not in ("text", "image", "audio"):
                raise ValueError(f"a part's `type` is text, image or audio, not {kind!r}")
            parts.append({"type": kind, kind: self._value(kind, part.get(kind))})
        return {"role": role, "content": parts}


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)
