"""Encodes a request's prompt: the stage's template, then the chat template, then the tokenizer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from ....stages.types.text import TextOptions, TextRequest
from ....transport.errors import ConfigError, InvalidRequest
from ...model.checks import check_token_id
from ..loading import Vision, max_length
from ..sequence import EMBEDDED, Sequence
from .messages import Messages, as_parts, as_raw_prompt, as_text, build_messages


class PromptEncoder:
    """Turns any form of prompt into a `Sequence`. `max_length` bounds prompt plus answer."""

    def __init__(self, model: Any, tokenizer: Any, vision: Vision, options: TextOptions) -> None:
        self.tokenizer = tokenizer
        self.vision = vision
        self.options = options
        self.max_length = max_length(model.config, options)
        self.vocab_size, self._width = model.get_input_embeddings().weight.shape
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        if options.chat_template_kwargs and not self._templater(images=False).chat_template:
            raise ConfigError("chat_template_kwargs: the model has no chat template")

    def encode(self, request: TextRequest, arguments: Mapping[str, Any]) -> Sequence:
        """Return the request's prompt. `arguments` fill the fields of the stage's template."""
        if request.prompt_embeds is not None:
            return self._from_embeds(request.prompt_embeds)
        if isinstance(request.prompt, list):
            return Sequence(list(request.prompt))
        messages, images = build_messages(request, self.options, arguments)
        if images and self.vision.refusal:
            raise InvalidRequest(f"images: {self.vision.refusal}")
        templater = self._templater(bool(images))
        chat = bool(templater.chat_template) and not request.raw
        if (request.messages or request.history) and not chat:
            raise InvalidRequest("messages: the model has no chat template; give it a `prompt`")
        text = self._apply_chat_template(messages, templater) if chat else as_raw_prompt(messages)
        if len(text) > self.max_length * self._longest_token:  # Not worth tokenizing.
            raise _too_long(f"{len(text)} characters", self.max_length)
        continued = not chat or "continue_final_message" in self.options.chat_template_kwargs
        if inputs := self.process_images(text, images) if images else {}:
            tokens = inputs["input_ids"][0].tolist()
        else:
            special = not chat if templater is self.tokenizer else self._lacks_bos(text)
            tokens = self.tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        return Sequence(tokens, prompt_text=text, continued=continued, inputs=inputs)

    def process_images(self, text: str, images: list[Any]) -> dict[str, Any]:
        """Return the model's inputs for a prompt with images."""
        special = {} if self._lacks_bos(text) else {"add_special_tokens": False}
        processor = self.vision.processor
        try:
            return dict(processor(text=[text], images=[images], return_tensors="pt", **special))
        except (ValueError, IndexError, StopIteration) as error:
            raise InvalidRequest(f"images: the model's processor refused them: {error!r}") from None

    def check(self, prompt: Sequence, limit: int, room: int) -> None:
        """Refuse a prompt that the model cannot read, or that leaves fewer than `room` tokens."""
        if len(prompt.tokens) + room > limit:
            raise _too_long(f"{len(prompt.tokens)} tokens", limit)
        if not prompt.tokens:
            raise InvalidRequest("the prompt is empty")
        # The model replaces an image's placeholder, so that token needs no embedding.
        placeholder = prompt.inputs and getattr(self.vision.processor, "image_token_id", None)
        highest = max((token for token in prompt.tokens if token != placeholder), default=0)
        check_token_id(highest, self.vocab_size, "prompt: it")

    def ending(self, prompt: Sequence) -> str:
        """Return text that ends as the prompt does."""
        if prompt.prompt_text is not None:
            return prompt.prompt_text
        return str(self.tokenizer.decode([t for t in prompt.tokens[-16:] if t != EMBEDDED]))

    def _templater(self, images: bool) -> Any:
        """Return the processor or the tokenizer, whichever has the chat template that applies."""
        processor = self.vision.processor
        usable = processor and processor.chat_template and (images or self.vision.primary)
        return processor if usable else self.tokenizer

    def _apply_chat_template(self, messages: Messages, templater: Any) -> str:
        """Render the messages. A tokenizer takes each content as text, and a processor as parts."""
        shaped = as_text if templater is self.tokenizer else as_parts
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


def _too_long(size: str, limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"the prompt has {size}, and max_model_len is {limit} tokens, the answer included"
    )
