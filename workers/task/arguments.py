"""Checks a request's values, converts them to a task pipeline's arguments, and makes the call.

A pipeline would fetch or open a string that it is given for a picture or a clip, so the checks let
no such string reach it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from transformers import GenerationConfig

from ...stages.options.schemas import schema_of
from ...stages.types.task import TASKS
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.audio import Audio
from ...transport.values.media import as_input
from ..model.copies import private_copies

WINDOW_S = 30  # The most that Whisper hears at once.
# These pipelines always truncate a long text, so the engine applies their `truncation` argument.
TRUNCATING = ("token-classification", "zero-shot-classification")
_SPEECH = "automatic-speech-recognition"
# Each input's class, and the words for it in an error.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("text", "text_pair", "question", "query"), (str, "a string")),
    **dict.fromkeys(("table", "questions"), (dict, "a mapping")),
    "image": (Image.Image, "a PIL image"),
    "audio": (Audio | bytes, "an omnistage.Audio or a file's bytes"),
}
# The arguments of `generate` that a request may give, besides the generation config's settings.
# `custom_generate` must not be among them, because it names code to run.
_GENERATE = {
    *("language", "task", "prompt_ids", "prompt_condition_type", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
    *("speaker_embeddings", "speaker_id", "speaking_rate", "tgt_lang"),
}


class Arguments:
    """Knows which arguments one pipeline takes, and in what form."""

    def __init__(self, task: str, pipeline: Any) -> None:
        self._task = task
        self._pipeline = pipeline
        self._needs = TASKS[task].needs.split()
        names = {*self._needs, *TASKS[task].takes.split(), "seed"}
        model, generation = pipeline.model, set()
        if model.can_generate():
            settings = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
            generation = settings | _parameters(model.generate) & _GENERATE
            names |= generation if task in (_SPEECH, "text-generation") else set()
        else:
            names -= {"generate_kwargs", "return_language"}
        names |= {"prompt"} if "text" in names else set()
        self.signature = Signature(frozenset(names), frozenset(self._needs))
        self.schemas = {name: schema_of(kind) for name, (kind, _) in _TYPES.items()}
        tokenizing = _parameters(pipeline.tokenizer.__call__) if pipeline.tokenizer else set()
        processing = getattr(pipeline.image_processor, "valid_kwargs", None)
        # The arguments that are mappings, with the keys that each may have.
        self._inner_names = {
            "generate_kwargs": generation,
            "forward_params": generation or _parameters(model.forward),
            "tokenize_kwargs": tokenizing,
            "tokenizer_kwargs": tokenizing,
            "image_processor_kwargs": set(getattr(processing, "__annotations__", ())),
        }

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return a request's values in the pipeline's form, or raise `InvalidRequest`."""
        named = {"text" if name == "prompt" else name: value for name, value in given.items()}
        try:
            for name, value in named.items():
                named[name] = self._value(name, value)
        except ValueError as refusal:
            raise InvalidRequest(f"{name}: {refusal}") from None
        return named

    def is_long(self, named: dict[str, Any]) -> bool:
        """Return whether the request has a clip of more than one window, and gives no chunking."""
        if self._task != _SPEECH or named.get("chunk_length_s"):
            return False
        return bool(len(named["audio"]) > WINDOW_S * self._pipeline.feature_extractor.sampling_rate)

    def for_a_long_clip(self) -> dict[str, Any]:
        """Return the arguments to add for a long clip.

        Without them, Whisper refuses it, and a CTC model's cost grows with its length squared."""
        if self._pipeline.type == "seq2seq_whisper":
            return {"return_timestamps": True}
        return {"chunk_length_s": WINDOW_S} if self._pipeline.type.startswith("ctc") else {}

    def call(self, named: dict[str, Any]) -> Any:
        """Call a private copy of the pipeline with `checked` values."""
        rest = dict(named)
        first = rest.pop(self._needs[0])
        if self._task in TRUNCATING:
            rest.pop("truncation", None)
        if "text_pair" in rest:
            first = {"text": first, "text_pair": rest.pop("text_pair")}
        if "questions" in rest:
            first = {"state": first, "questions": rest.pop("questions")}
        if "image" in rest:
            rest["images"] = rest.pop("image")
        # A CTC model's beam search `decoder` holds a language model, which is too large to copy.
        own, *_ = private_copies(self._pipeline, type(getattr(self._pipeline, "decoder", None)))
        result = own(first, **rest)
        if self._task == _SPEECH and "chunks" in result:  # A silent window leaves an empty chunk.
            result["chunks"] = [chunk for chunk in result["chunks"] if chunk["text"]]
        return result

    def _value(self, name: str, value: Any) -> Any:
        """Convert one value, or raise `ValueError` with the reason."""
        kind, wanted = (dict, "a mapping") if name in self._inner_names else (object, "")
        kind, wanted = _TYPES.get(name, (kind, wanted))
        if not isinstance(value, kind):
            hint = "; take one item, or map over them with `each`" * isinstance(value, list)
            raise ValueError(f"expected {wanted}, got {type(value).__name__}{hint}")
        if name in self._inner_names:
            if stray := [key for key in value if key not in self._inner_names[name]]:
                raise ValueError(unknown("key", stray[0], self._inner_names[name]))
            return dict(value)  # Pipelines write into these mappings.
        if name == "audio":
            clip = Audio.read(value) if isinstance(value, bytes) else value
            extractor = self._pipeline.feature_extractor
            if extractor is None or not clip.seconds:
                raise ValueError("it has no samples" if extractor else "the model takes none")
            return clip.mono(extractor.sampling_rate)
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


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _parameters(function: Callable[..., Any]) -> set[str]:
    """Return a function's parameters, apart from `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
