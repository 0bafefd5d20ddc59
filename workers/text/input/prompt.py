"""From a request's inputs to its prompt's tokens: our template, then the model's chat template."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor

from ....stages.types.text import TextOptions, TextRequest
from ....transport.errors import ConfigError, InvalidRequest
from ..loading import Vision
from ..sequence import EMBEDDED, Prefilled
from .content import Messages, as_parts, as_text, completed, text_in, without_images


@dataclass
class Prompt:
    tokens: list[int]
    text: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    embeds: Tensor | None = None
    prefilled: Prefilled | None = None
    continued: bool = True  # the answer goes on with its text, and is no new turn of a chat


class Prompter:
    def __init__(
        self, tokenizer: Any, vision: Vision, table: torch.Size, options: TextOptions, length: int
    ) -> None:
        """`table`: the shape of the model's embeddings."""
        self._tokenizer = tokenizer
        self._vision = vision
        self._vocabulary, self._width = table
        self._options = options
        self.length = length
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        if options.chat_template_kwargs and not self._templater(images=False).chat_template:
            raise ConfigError("chat_template_kwargs: the model has no chat template")

    def encode(self, request: TextRequest, arguments: Mapping[str, Any]) -> Prompt:
        if request.prompt_embeds is not None:
            return self._embedded(request.prompt_embeds)
        if isinstance(request.prompt, list):
            return Prompt(list(request.prompt))
        absent = request.messages is None and request.prompt is None
        messages, images = without_images(request)
        untemplated = self._options.template is None and not images
        if absent and (untemplated or "prompt" in self._options.template_fields):
            raise InvalidRequest("missing 'prompt' or 'messages'")
        if images and self._vision.refusal:
            raise InvalidRequest(f"images: {self._vision.refusal}")
        templater = self._templater(bool(images))
        chat = bool(templater.chat_template) and not request.raw
        if (request.messages or request.history) and not chat:
            raise InvalidRequest("messages: the model has no chat template; give it a `prompt`")
        text = self._text(self._completed(messages, arguments), templater if chat else None)
        if len(text) > self.length * self._longest_token:
            raise InvalidRequest(f"the prompt has {len(text)} characters, and {self._limit()}")
        continued = not chat or "continue_final_message" in self._options.chat_template_kwargs
        if images:
            return replace(self.with_images(text, images), continued=continued)
        special = not chat if templater is self._tokenizer else self._lacks_bos(text)
        tokens = self._tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        return Prompt(tokens, text, continued=continued)

    def _templater(self, images: bool) -> Any:
        processor = self._vision.processor
        usable = processor and processor.chat_template and (images or self._vision.leads)
        return processor if usable else self._tokenizer

    def _completed(self, messages: Messages, arguments: Mapping[str, Any]) -> Messages:
        content = messages[-1]["content"]
        prompt = text_in(content) if isinstance(content, list) and content else content
        fields = {**arguments, "prompt": prompt}
        return completed(messages, self._options.template, fields, self._options.system)

    def _text(self, messages: Messages, templater: Any) -> str:
        if templater is None:
            return "\n\n".join(text_in(message["content"]) for message in messages)
        shaped = as_text if templater is self._tokenizer else as_parts
        try:
            text = templater.apply_chat_template(
                [{**message, "content": shaped(message["content"])} for message in messages],
                **{"add_generation_prompt": True, **self._options.chat_template_kwargs},
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:  # such as roles that do not alternate
            raise InvalidRequest(f"messages: the chat template refused them: {error}") from None
        return str(text)

    def _lacks_bos(self, text: str) -> bool:
        """A processor adds special tokens unless its template has."""
        return not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))

    def with_images(self, text: str, images: list[Any]) -> Prompt:
        special = {} if self._lacks_bos(text) else {"add_special_tokens": False}
        try:
            made = self._vision.processor(
                text=[text], images=[images], return_tensors="pt", **special
            )
        except (ValueError, IndexError, StopIteration) as error:
            raise InvalidRequest(f"images: the model's processor refused them: {error!r}") from None
        return Prompt(made["input_ids"][0].tolist(), text, dict(made))

    def _embedded(self, given: Any) -> Prompt:
        if isinstance(given, np.ndarray) and given.dtype.kind == "f":
            given = torch.from_numpy(given)
        if not isinstance(given, Tensor) or not given.is_floating_point():
            raise InvalidRequest("prompt_embeds: expected a tensor or an array of floats")
        rows = given[0] if given.ndim == 3 and len(given) == 1 else given
        if rows.ndim != 2 or rows.shape[1] != self._width:
            raise InvalidRequest(
                f"prompt_embeds: expected shape (1, tokens, {self._width}), "
                f"got {tuple(given.shape)}"
            )
        if not rows.isfinite().all():
            raise InvalidRequest("prompt_embeds: not all are finite")
        return Prompt([EMBEDDED] * len(rows), embeds=rows)

    def check(self, prompt: Prompt, room: int) -> None:
        """`room`: the tokens that it must leave for an answer."""
        if len(prompt.tokens) + room > self.length:
            raise InvalidRequest(f"the prompt has {len(prompt.tokens)} tokens, and {self._limit()}")
        if not prompt.tokens:
            raise InvalidRequest("the prompt is empty")
        # On a GPU, an index beyond the embeddings would end every request of the process.
        placeholder = prompt.inputs and getattr(self._vision.processor, "image_token_id", None)
        beyond = (t for t in prompt.tokens if t >= self._vocabulary and t != placeholder)
        if (token := next(beyond, None)) is not None:
            raise InvalidRequest(
                f"prompt: it has the token {token}, and the model's token ids are below "
                f"{self._vocabulary}"
            )

    def _limit(self) -> str:
        return f"max_model_len is {self.length} tokens, the answer included"

    def ending(self, prompt: Prompt) -> str:
        if prompt.text is not None:
            return prompt.text
        return str(self._tokenizer.decode([t for t in prompt.tokens[-16:] if t != EMBEDDED]))
