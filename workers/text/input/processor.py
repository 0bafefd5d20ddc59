"""Loads a model's processor, and makes the model's inputs for a prompt with media."""

import base64
import hashlib
import math
import struct
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from ....stages.types.text import TextOptions
from ....transport.errors import ConfigError, InvalidRequest
from ...model.processors import load_processor, video_refusal
from ...nested import leaves
from ..messages import ARGUMENTS, Media, Messages, opened_image
from ..sequence import MediaItem, Sequence
from .decoding import decoded_clip, decoded_video

Inputs = dict[str, Any]
_MEDIA_LOADERS = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText")
_PARTS = {"image": "image_processor", "audio": "_audio_processor", "video": "video_processor"}


class MediaProcessor:
    """A model's processor, and the kinds of media that requests can have."""

    def __init__(self, options: TextOptions, hub: dict[str, Any], model: Any, loader: Any) -> None:
        """Without `vision: true`, a processor that does not load only turns media off."""
        has_tower = model.get_encoder("audio") is not model
        # A causal LM that also takes media treats a prompt of text as any causal LM does.
        self.primary = loader.__name__ in _MEDIA_LOADERS or (
            has_tower and loader is not transformers.AutoModelForCausalLM
        )
        self.stock: Any = None
        self.refusals: dict[str, str] = {}  # Why a request cannot have a kind.
        self.failures: list[str] = []  # For `health()`: what the model could do, and cannot here.
        # The kinds whose encoder runs apart from the prompt, and whether on each item alone.
        self.encodes_alone: dict[str, bool] = {}
        self._config = model.config
        self._hears = cache(self._hears_the_end)
        name = type(model).__name__
        if not self.primary and name not in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.values():
            why = f"{name} reads only text"
            self.refusals = dict.fromkeys(ARGUMENTS, why)
            self.refusals["image"] += "; if the checkpoint has a vision tower, set `vision: true`"
            return
        try:
            self.stock = self._load(options.model, hub)
        except Exception as error:  # The processor may need a package that text does not.
            why = f"its processor did not load: {' '.join(str(error).split())}"
            if options.vision:
                raise ConfigError(f"vision: {why}") from error
            self.refusals = dict.fromkeys(ARGUMENTS, why)
            self.failures = [f"it takes only text: {why}"]
        for kind, part in _PARTS.items():
            if getattr(self.stock, part, None) is None:
                self.refusals.setdefault(kind, f"{name} takes no {ARGUMENTS[kind]}")

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ARGUMENTS if kind not in self.refusals]

    @property
    def renders_messages(self) -> bool:
        """Whether the processor goes from messages to tokens by itself, as Voxtral's does."""
        return self.stock is not None and _renders_messages(self.stock)

    @property
    def sample_rate(self) -> int:
        return int(self.stock._audio_processor.sampling_rate)

    def disable(self, kind: str, why: str) -> None:
        self.refusals[kind] = why
        self.failures.append(f"it takes no {ARGUMENTS[kind]}: {why}")

    def placeholder(self, kind: str) -> int | None:
        """Return the token that the model replaces with an encoder's output."""
        name = f"{kind}_token_id"
        return getattr(self.stock, name, None) or getattr(self._config, name, None)

    def decoded(self, media: Media, video_fps: float | None) -> Media:
        """Decode a request's media, and return them as the processor takes them."""
        decoders: dict[str, Callable[[Any], Any]] = {
            "image": opened_image,
            "audio": self._whole_clip,
            "video": lambda video: decoded_video(video, video_fps, self.stock.video_processor),
        }
        decoded = {}
        for kind, items in media.items():
            try:
                decoded[kind] = [decoders[kind](item) for item in items]
            except ValueError as error:
                raise InvalidRequest(f"{ARGUMENTS[kind]}: {error}") from None
        return decoded

    def sequence(self, prompt: str | Messages, media: Media) -> Sequence:
        """Return a prompt with its decoded media, and the items that the encoders must read."""
        try:
            inputs = self._inputs(prompt, media)
        except MemoryError:
            raise
        except Exception as error:  # Processors and mistral-common raise many kinds.
            names = ", ".join(map(ARGUMENTS.__getitem__, media)) or "messages"
            raise InvalidRequest(f"{names}: the model's processor refused: {error!r}") from None
        sequence = Sequence(inputs["input_ids"][0].tolist())
        if media:
            sequence.inputs, sequence.has_media = inputs, True
        # One call of an encoder may serve two kinds, so either all are encoded apart, or none.
        if media.keys() <= self.encodes_alone.keys():
            sequence.unencoded = [
                MediaItem(kind, _digest(own), own)
                for kind in media
                for own in self._encoder_inputs(kind, media, inputs)
            ]
        return sequence

    def bare_prompt(self, kind: str, count: int) -> str | Messages:
        """Return a short prompt with room for `count` items of one kind."""
        parts = [*[{"type": kind, kind: ""}] * count, {"type": "text", "text": "What is this?"}]
        messages = [{"role": "user", "content": parts}]
        if self.renders_messages:
            return messages
        if self.stock.chat_template:
            return str(self.stock.apply_chat_template(messages))
        begins = getattr(self.stock, "boi_token", None) if kind == "image" else None
        return f"{(begins or getattr(self.stock, f'{kind}_token', '')) * count} A"

    def _encoder_inputs(self, kind: str, media: Media, whole: Inputs) -> list[Inputs]:
        """Return the inputs of each item alone if those add up to the prompt's, else of all."""
        items, token = media[kind], self.placeholder(kind)
        if self.encodes_alone[kind] and len(items) > 1:
            alone = [self._bare_inputs(kind, [item]) for item in items]
            # Some processors divide a budget of tokens among a prompt's items.
            counts = [each["input_ids"][0].tolist().count(token) for each in (whole, *alone)]
            if counts[0] == sum(counts[1:]):
                return alone
        return [whole if len(media) == 1 else self._bare_inputs(kind, items)]

    def _bare_inputs(self, kind: str, items: list[Any]) -> Inputs:
        return self._inputs(self.bare_prompt(kind, len(items)), {kind: items})

    def _inputs(self, prompt: str | Messages, media: Media) -> Inputs:
        if not isinstance(prompt, str):
            clips = (_wav_base64(clip, self.sample_rate) for clip in media.get("audio", ()))
            messages = [
                {**message, "content": [_with_clip(part, clips) for part in message["content"]]}
                for message in prompt
            ]
            return dict(self.stock.apply_chat_template(messages))
        given: dict[str, Any] = {}
        if not lacks_bos(self.stock.tokenizer, prompt):
            given["add_special_tokens"] = False
        if "image" in media:
            given["images"] = [media["image"]]
        if "audio" in media:
            given |= {"audio": media["audio"], "sampling_rate": self.sample_rate}
        if "video" in media:
            frames, metadata = map(list, zip(*media["video"], strict=True))
            given |= {"videos": [frames], "video_metadata": metadata, "do_sample_frames": False}
        return dict(self.stock(text=[prompt], return_tensors="pt", **given))

    def _whole_clip(self, given: Any) -> Any:
        """Decode a clip, and refuse one whose end the feature extractor would cut off."""
        samples = decoded_clip(given, self.sample_rate)
        seconds = len(samples) / self.sample_rate
        if not self._hears(whole := math.ceil(seconds)):
            most = bisect(range(1, whole), False, key=lambda each: not self._hears(each))
            raise ValueError(f"a clip has {seconds:.2f} s, and the model hears at most {most} s")
        return samples

    def _hears_the_end(self, seconds: int) -> bool:
        """Return whether a clip's end reaches the model. No one setting states that limit."""
        silent = np.zeros(seconds * self.sample_rate, np.float32)
        beeping, tail = silent.copy(), self.sample_rate // 10
        beeping[-tail:] = np.sin(np.arange(tail))
        return len({_digest(self._bare_inputs("audio", [clip])) for clip in (silent, beeping)}) > 1

    def _load(self, source: str, hub: dict[str, Any]) -> Any:
        """Load the processor, without its video part if that lacks torchvision."""
        processor = load_processor(source, hub)
        if refusal := video_refusal(processor):
            self.disable("video", refusal)
        if all(getattr(processor, part, None) is None for part in _PARTS.values()):
            raise OSError("the model has no image processor and no feature extractor")
        if _renders_messages(processor) and not transformers.utils.is_mistral_common_available():
            raise ImportError(
                'it needs a recent mistral-common: pip install -U "mistral-common[audio]"'
            )
        return processor


def lacks_bos(tokenizer: Any, text: str) -> bool:
    """Return whether special tokens must be added: a chat template may have written them."""
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def _renders_messages(processor: Any) -> bool:
    own = type(processor).apply_chat_template is not transformers.ProcessorMixin.apply_chat_template
    return own and not processor.chat_template


def _digest(inputs: Inputs) -> bytes:
    """Hash what an encoder gets: all inputs but those that describe the prompt's tokens."""
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        if name not in ("input_ids", "attention_mask") and not name.endswith("token_type_ids"):
            for leaf in leaves(value):
                if isinstance(leaf, torch.Tensor | np.ndarray):
                    tensor = torch.as_tensor(leaf)
                    digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
                    leaf = tensor.shape, tensor.dtype
                digest.update(repr((name, leaf)).encode())
    return digest.digest()


def _with_clip(part: dict[str, Any], clips: Iterator[str]) -> dict[str, Any]:
    return {"type": "audio", "base64": next(clips)} if part["type"] == "audio" else part


def _wav_base64(samples: Any, sample_rate: int) -> str:
    """Encode a mono WAV file of floats, so that the samples arrive unchanged."""
    layout = struct.pack("<IHHIIHH", 16, 3, 1, sample_rate, 4 * sample_rate, 4, 32)
    data = samples.astype("<f4").tobytes()
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", len(data)) + data
    return base64.b64encode(b"RIFF" + struct.pack("<I", len(body)) + body).decode()
