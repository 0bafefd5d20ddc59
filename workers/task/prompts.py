"""Lends the task stage's handling of prompts to a stage type that has a model of its own."""

from collections.abc import Sequence
from typing import Any

from ...transport.errors import InvalidRequest
from ..model.processors import video_refusal
from .arguments import Arguments
from .loading import load_processor
from .pipelines.omni import Answering

_VIDEO_FPS = 2.0


class PromptEncoder:
    """Checks a conversation with its media, and encodes it for `model.generate`.

    `kind` is the `model_type` of the checkpoint at `source`, and `hub` the engine's `hub_kwargs`.
    `system` opens each conversation that has no system message."""

    def __init__(
        self, model: Any, kind: str, source: str, *, hub: dict[str, Any], system: str | None = None
    ) -> None:
        self._answering = Answering(model, load_processor(kind, source, hub), ["text"])
        self._answering.system = system
        self._arguments = Arguments("any-to-any", self._answering)
        self.tokenizer = self._answering.tokenizer
        self.limit: int = model.config.get_text_config().max_position_embeddings
        self._most_characters = self.limit * max(map(len, self.tokenizer.get_vocab()))

    def encode(
        self,
        prompt: str | None = None,
        messages: list[Any] | None = None,
        *,
        history: Sequence[Any] = (),
        images: Sequence[Any] = (),
        clips: Sequence[Any] = (),
        video: Any = None,
        video_fps: float | None = None,
    ) -> Any:
        """Return the processor's output, in fewer than `limit` tokens, or raise InvalidRequest."""
        if messages and prompt is not None:
            raise InvalidRequest("messages: cannot go with `prompt`")
        if messages and history:
            raise InvalidRequest("history: cannot go with `messages`")
        if history:
            messages, prompt = [*history, {"role": "user", "content": prompt or ""}], None
        given = {"text": prompt, "messages": [*map(_in_parts, messages or ())], "images": [*images]}
        named = self._arguments.checked({name: value for name, value in given.items() if value})
        named["clips"] = [self._arguments.checked({"audio": clip})["audio"] for clip in clips]
        processing = self._add_video(named, video, video_fps)
        parts = [part for message in named.get("messages", ()) for part in message["content"]]
        limit = f"the model reads {self.limit} tokens, the answer included"
        length = len(prompt or "") + sum(len(part.get("text", "")) for part in parts)
        if length > self._most_characters:  # Tokenizing it would hold up every other request.
            raise InvalidRequest(f"the prompt has {length} characters, and {limit}")
        try:
            inputs = self._answering.inputs(named, **processing)
        except ValueError as refusal:
            raise InvalidRequest(str(refusal)) from None
        if (length := inputs.input_ids.shape[1]) >= self.limit:
            raise InvalidRequest(f"the prompt has {length} tokens, and {limit}")
        return inputs

    def _add_video(self, named: dict[str, Any], frames: Any, fps: float | None) -> dict[str, Any]:
        """Add the checked frames to `named`, and return the processor's settings for them."""
        if frames is None:
            if fps is not None:
                raise InvalidRequest("video_fps: has no effect without `video`")
            return {}
        if refusal := video_refusal(self._answering.processor):
            raise InvalidRequest(f"video: {refusal}")
        named |= self._arguments.checked({"video": frames})
        return {"do_sample_frames": False, "fps": fps or _VIDEO_FPS}


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Turn each bare string among a message's parts into a part of type text."""
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return message | {"content": parts}
