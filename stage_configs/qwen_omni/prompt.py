"""Turns a request's text, sound and pictures into the thinker's inputs."""

from typing import Any

from PIL import Image
from transformers import Qwen2_5OmniProcessor

from omnistage import Audio, InvalidRequest
from omnistage.plugin import as_seen

from . import ThinkerRequest

_SHORTEST_S = 0.05  # A shorter clip makes no token.
_PLACEHOLDERS = ("audio", "audio_bos", "image", "video", "vision_bos")


class _Processor(Qwen2_5OmniProcessor):  # type: ignore[misc]
    """The stock processor without its video part, which cannot be loaded without torchvision."""

    # transformers reads a processor's parts from this signature, and pairs them up in order.
    def __init__(
        self,
        image_processor: Any,
        feature_extractor: Any,
        tokenizer: Any,
        chat_template: Any = None,
    ) -> None:
        super().__init__(image_processor, feature_extractor, tokenizer, chat_template=chat_template)


class PromptEncoder:
    """Checks a request's messages, and encodes them in fewer than `limit` tokens."""

    def __init__(self, model: str, hub: dict[str, Any], system: str | None, limit: int) -> None:
        self._processor = _Processor.from_pretrained(model, **hub)
        self.tokenizer = self._processor.tokenizer
        self._placeholders = [getattr(self._processor, f"{name}_token") for name in _PLACEHOLDERS]
        self._system = system
        self._limit = limit
        self._max_characters = limit * max(map(len, self.tokenizer.get_vocab()))

    def encode(self, request: ThinkerRequest) -> Any:
        """Return the processor's token ids, and its features for the sound and the pictures."""
        processor, messages = self._processor, self._messages(request)
        parts = [part for message in messages for part in message["content"]]
        clips = [self._samples(part["audio"]) for part in parts if part["type"] == "audio"]
        images = [part["image"] for part in parts if part["type"] == "image"]
        (text,) = processor.apply_chat_template([messages], add_generation_prompt=True)
        limit = f"the model reads {self._limit} tokens, the answer included"
        if len(text) > self._max_characters:
            raise InvalidRequest(f"the prompt has {len(text)} characters, and {limit}")
        try:
            inputs = processor(
                text=text, audio=clips or None, images=images or None, return_tensors="pt"
            )
        except ValueError as refusal:  # For example, a picture is too narrow.
            raise InvalidRequest(str(refusal)) from None
        if (length := inputs.input_ids.shape[1]) >= self._limit:
            raise InvalidRequest(f"the prompt has {length} tokens, and {limit}")
        return inputs

    def _messages(self, request: ThinkerRequest) -> list[dict[str, Any]]:
        """Return the conversation in checked parts, with the request's media in its last turn."""
        if request.messages and request.prompt is not None:
            raise InvalidRequest("messages: cannot go with `prompt`")
        given = request.messages or [{"role": "user", "content": request.prompt or []}]
        if any(not isinstance(each.get("role"), str) or "content" not in each for each in given):
            raise InvalidRequest("messages: each needs a `role` and a `content`")
        if self._system and given[0]["role"] != "system":
            given = [{"role": "system", "content": self._system}, *given]
        contents = [_listed(message["content"]) for message in given]
        images = [*_listed(request.image), *_listed(request.images)]
        contents[-1] = [
            *({"type": "image", "image": image} for image in images),
            *({"type": "audio", "audio": clip} for clip in _listed(request.audio)),
            *contents[-1],
        ]
        if not contents[-1]:
            raise InvalidRequest("the prompt is empty")
        return [
            {"role": message["role"], "content": [self._part(part) for part in content]}
            for message, content in zip(given, contents, strict=True)
        ]

    def _part(self, part: Any) -> dict[str, Any]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                for mark in self._placeholders:
                    if mark in text:  # The model would expect a clip or a picture there.
                        raise InvalidRequest(f"the text has {mark}, which marks sound or pictures")
                return {"type": "text", "text": text}
            case {"type": "image", "image": Image.Image() as image}:
                try:
                    return {"type": "image", "image": as_seen(image)}
                except ValueError as refusal:
                    raise InvalidRequest(f"images: {refusal}") from None
            case {"type": "audio", "audio": Audio() as clip}:
                return {"type": "audio", "audio": clip}
            case {"type": "image", "image": other}:
                raise InvalidRequest(f"images: expected a PIL image, got {type(other).__name__}")
            case {"type": "audio", "audio": other}:
                raise InvalidRequest(f"audio: expected an Audio, got {type(other).__name__}")
        raise InvalidRequest("messages: a part of a `content` is of type text, image or audio")

    def _samples(self, clip: Audio) -> Any:
        extractor = self._processor.feature_extractor
        if not _SHORTEST_S <= clip.seconds <= extractor.chunk_length:  # Longer clips get cut.
            raise InvalidRequest(
                f"audio: a clip has {clip.seconds:.2f} s, and the model hears "
                f"{_SHORTEST_S} to {extractor.chunk_length} s"
            )
        try:
            return clip.mono(extractor.sampling_rate)
        except ValueError as refusal:
            raise InvalidRequest(f"audio: {refusal}") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
