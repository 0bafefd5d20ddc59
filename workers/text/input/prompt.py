"""Encodes a request's prompt: the stage's template, then the chat template, then the tokenizer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from ....stages.types.text import TextOptions, TextRequest
from ....transport.errors import ConfigError, InvalidRequest
from ...model.checks import check_token_id
from ..loading import max_length
from ..sequence import EMBEDDED, Sequence
from .messages import ARGUMENTS, Media, Messages, as_parts, as_raw_prompt, as_text, build_messages
from .processor import MediaProcessor


class PromptEncoder:
    """Turns any form of prompt into a `Sequence`. `max_length` bounds prompt plus answer."""

    def __init__(
        self, model: Any, tokenizer: Any, media: MediaProcessor, options: TextOptions
    ) -> None:
        self.tokenizer = tokenizer
        self.media = media
        self.options = options
        self.max_length = max_length(model.config, options)
        self.vocab_size, self._width = model.get_input_embeddings().weight.shape
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        if options.chat_template_kwargs and not _template_of(self._templater(False)):
            raise ConfigError("chat_template_kwargs: the model has no chat template")

    def prepare(
        self, request: TextRequest, arguments: Mapping[str, Any]
    ) -> Sequence | Callable[[], Sequence]:
        """Return the request's prompt or, if it has media, the slow call that makes the prompt.

        `arguments` fill the fields of the stage's template."""
        if request.prompt_embeds is not None:
            return self._from_embeds(request.prompt_embeds)
        if isinstance(request.prompt, list):
            return Sequence(list(request.prompt))
        messages, media = build_messages(request, self.options, arguments)
        if kind := next((kind for kind in media if kind in self.media.refusals), None):
            raise InvalidRequest(f"{ARGUMENTS[kind]}: {self.media.refusals[kind]}")
        if request.video_fps and "video" not in media:
            raise InvalidRequest("video_fps: the request has no video")
        if self.media.renders_messages and not request.raw:
            shaped = [{**message, "content": as_parts(message["content"])} for message in messages]
            self._check_length(as_raw_prompt(shaped))
            make = partial(self._processed, shaped, media, request, continued=False)
            return make if media else make()
        templater = self._templater(bool(media))
        chat = bool(_template_of(templater)) and not request.raw
        if (request.messages or request.history) and not chat:
            raise InvalidRequest("messages: the model has no chat template; give it a `prompt`")
        text = self._apply_chat_template(messages, templater) if chat else as_raw_prompt(messages)
        self._check_length(text)
        continued = not chat or "continue_final_message" in self.options.chat_template_kwargs
        if media:
            return partial(self._processed, text, media, request, continued)
        special = not chat if templater is self.tokenizer else self._lacks_bos(text)
        tokens = self.tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        return Sequence(tokens, prompt_text=text, continued=continued)

    def check(self, prompt: Sequence, limit: int, room: int) -> None:
        """Refuse a prompt that the model cannot read, or that leaves fewer than `room` tokens."""
        if len(prompt.tokens) + room > limit:
            raise _too_long(f"{len(prompt.tokens)} tokens", limit)
        if not prompt.tokens:
            raise InvalidRequest("the prompt is empty")
        # The model replaces the placeholders of media, so those tokens need no embedding.
        placeholders = map(self.media.placeholder, self.media.kinds if prompt.has_media else ())
        highest = max(set(prompt.tokens).difference(placeholders), default=0)
        check_token_id(highest, self.vocab_size, "prompt: it")

    def ending(self, prompt: Sequence) -> str:
        """Return text that ends as the prompt does."""
        if prompt.prompt_text is not None:
            return prompt.prompt_text
        return str(self.tokenizer.decode([t for t in prompt.tokens[-16:] if t != EMBEDDED]))

    def _processed(
        self, prompt: str | Messages, media: Media, request: TextRequest, continued: bool
    ) -> Sequence:
        sequence = self.media.sequence(prompt, self.media.decoded(media, request.video_fps))
        sequence.prompt_text = prompt if isinstance(prompt, str) else None
        sequence.continued = continued
        return sequence

    def _check_length(self, text: str) -> None:
        if len(text) > self.max_length * self._longest_token:  # Not worth tokenizing.
            raise _too_long(f"{len(text)} characters", self.max_length)

    def _templater(self, has_media: bool) -> Any:
        """Return the processor or the tokenizer, whichever has the chat template that applies."""
        processor = self.media.stock
        usable = _template_of(processor) and (has_media or self.media.primary)
        return processor if usable else self.tokenizer

    def _apply_chat_template(self, messages: Messages, templater: Any) -> str:
        """Render the messages. A tokenizer takes each content as text, and a processor as parts."""
        shaped = as_text if templater is self.tokenizer else _as_named_parts
        messages = [{**message, "content": shaped(message["content"])} for message in messages]
        settings = {"add_generation_prompt": True, **self.options.chat_template_kwargs}
        try:
            return str(templater.apply_chat_template(messages, **settings, tokenize=False))
        except (TemplateError, TypeError) as error:  # For example, the roles do not alternate.
            raise InvalidRequest(f"messages: the chat template refused them: {error}") from None

    def _lacks_bos(self, text: str) -> bool:
        """Return whether special tokens must be added: a chat template may have written them."""
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def _from_embeds(self, given: Any) -> Sequence:
        if isinstance(given, np.ndarray) and given.dtype.kind == "f":
            given = torch.from_numpy(given)
        if not isinstance(given, Tensor) or not given.is_floating_point():
            raise InvalidRequest("prompt_embeds: expected a tensor or an array of floats")
        rows = given[0] if given.ndim == 3 and len(given) == 1 else given
        if rows.ndim != 2 or rows.shape[1] != self._width:
            expected, got = f"(1, tokens, {self._width})", tuple(given.shape)
            raise InvalidRequest(f"prompt_embeds: expected shape {expected}, got {got}")
        if not rows.isfinite().all():
            raise InvalidRequest("prompt_embeds: they hold NaN or infinity")
        return Sequence([EMBEDDED] * len(rows), embeds=rows)


def _template_of(templater: Any) -> Any:
    return getattr(templater, "chat_template", None)


def _as_named_parts(content: Any) -> Any:
    """Some templates know a part with media by its key, and not by its `type`."""
    return [{p["type"]: "", **p} if p["type"] in ARGUMENTS else p for p in as_parts(content)]


def _too_long(size: str, limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"the prompt has {size}, and max_model_len is {limit} tokens, the answer included"
    )
