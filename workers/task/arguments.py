"""From a request to a pipeline's arguments. A pipeline would fetch or open a string that it is
given for a picture or a clip, so none reaches it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from transformers import FeatureExtractionMixin, GenerationConfig, ImageProcessingMixin

from ...stages.options.schemas import schema_of
from ...stages.types.task import TASKS
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.audio import Audio
from ...transport.values.media import as_input

WINDOW_S = 30  # the most that whisper hears at once
# These pipelines always cut a long text, so the engine applies their `truncation`.
CUTTING = ("token-classification", "zero-shot-classification")
_SPEECH = "automatic-speech-recognition"
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("text", "text_pair", "question", "query"), (str, "a string")),
    **dict.fromkeys(("table", "questions"), (dict, "a mapping")),
    "image": (Image.Image, "a PIL image"),
    "audio": (Audio | bytes, "an omnistage.Audio or a file's bytes"),
}
# Beside the generation config's. `custom_generate` is not among them: it names code to run.
_GENERATE = {
    *("language", "task", "prompt_ids", "prompt_condition_type", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
    *("speaker_embeddings", "speaker_id", "speaking_rate", "tgt_lang"),
}
_MUTABLE = (dict, list, set, GenerationConfig, FeatureExtractionMixin, ImageProcessingMixin)


class Arguments:
    def __init__(self, task: str, pipeline: Any) -> None:
        self._task = task
        self._pipeline = pipeline
        self._needs = TASKS[task].needs.split()
        names = {*self._needs, *TASKS[task].takes.split(), "seed"}
        model, generation = pipeline.model, set()
        if model.can_generate():
            settings = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
            generation = settings | _named(model.generate) & _GENERATE
            names |= generation if task in (_SPEECH, "text-generation") else set()
        else:
            names -= {"generate_kwargs", "return_language"}
        names |= {"prompt"} if "text" in names else set()
        self.signature = Signature(frozenset(names), frozenset(self._needs))
        self.schemas = {name: schema_of(kind) for name, (kind, _) in _TYPES.items()}
        tokenizing = _named(pipeline.tokenizer.__call__) if pipeline.tokenizer else set()
        processing = getattr(pipeline.image_processor, "valid_kwargs", None)
        self._inner_names = {
            "generate_kwargs": generation,
            "forward_params": generation or _named(model.forward),
            "tokenize_kwargs": tokenizing,
            "tokenizer_kwargs": tokenizing,
            "image_processor_kwargs": set(getattr(processing, "__annotations__", ())),
        }

    def checked(self, given: dict[str, Any]) -> dict[str, Any]:
        """With each value in the form that the pipeline takes."""
        named = {"text" if name == "prompt" else name: value for name, value in given.items()}
        if missing := [name for name in self._needs if name not in named]:
            raise InvalidRequest(f"missing {missing[0]!r}")
        try:
            for name, value in named.items():
                named[name] = self._value(name, value)
        except ValueError as refusal:
            raise InvalidRequest(f"{name}: {refusal}") from None
        return named

    def is_long(self, named: dict[str, Any]) -> bool:
        if self._task != _SPEECH or named.get("chunk_length_s"):
            return False
        return bool(len(named["audio"]) > WINDOW_S * self._pipeline.feature_extractor.sampling_rate)

    def for_a_long_clip(self) -> dict[str, Any]:
        """Without these, whisper refuses it, and a CTC model's cost grows with its square."""
        if self._pipeline.type == "seq2seq_whisper":
            return {"return_timestamps": True}
        return {"chunk_length_s": WINDOW_S} if self._pipeline.type.startswith("ctc") else {}

    def call(self, named: dict[str, Any]) -> Any:
        rest = dict(named)
        first = rest.pop(self._needs[0])
        if self._task in CUTTING:
            rest.pop("truncation", None)
        if "text_pair" in rest:
            first = {"text": first, "text_pair": rest.pop("text_pair")}
        if "questions" in rest:
            first = {"state": first, "questions": rest.pop("questions")}
        if "image" in rest:
            rest["images"] = rest.pop("image")
        result = _private_copy(self._pipeline)(first, **rest)
        if self._task == _SPEECH and "chunks" in result:  # a window without speech leaves one empty
            result["chunks"] = [chunk for chunk in result["chunks"] if chunk["text"]]
        return result

    def _value(self, name: str, value: Any) -> Any:
        kind, wanted = (dict, "a mapping") if name in self._inner_names else (object, "")
        kind, wanted = _TYPES.get(name, (kind, wanted))
        if not isinstance(value, kind):
            hint = "; take one item, or map over them with `each`" * isinstance(value, list)
            raise ValueError(f"expected {wanted}, got {type(value).__name__}{hint}")
        if name in self._inner_names:
            if stray := [key for key in value if key not in self._inner_names[name]]:
                raise ValueError(unknown("key", stray[0], self._inner_names[name]))
            return dict(value)  # pipelines write into these
        if name == "audio":
            clip = Audio.read(value) if isinstance(value, bytes) else value
            hearer = self._pipeline.feature_extractor
            if hearer is None or not clip.seconds:
                raise ValueError("it has no samples" if hearer else "the model takes none")
            return clip.mono(hearer.sampling_rate)
        if name in ("images", "video"):
            if not _is_list_of(Image.Image, value):
                raise ValueError("expected a list of PIL images")
            return np.stack(as_input(name, value)) if name == "video" else as_input(name, value)
        if name == "image":
            return as_input(name, value)
        if name == "candidate_labels":
            if isinstance(value, str):  # some pipelines would take each letter for a label
                value = [label.strip() for label in value.split(",") if label.strip()]
            if not _is_list_of(str, value):
                raise ValueError("expected a list of strings")
        return value


def _private_copy(pipeline: Any) -> Any:
    """Shares the model, and the tokenizer, to which each call gives all of its settings."""
    own = copy.copy(pipeline)
    state = {name: value for name, value in vars(own).items() if isinstance(value, _MUTABLE)}
    vars(own).update(copy.deepcopy(state, {id(own.tokenizer): own.tokenizer}))
    return own


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _named(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
