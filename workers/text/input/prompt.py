"""Encodes a request's prompt: the stage's template, then the chat template, then the tokenizer."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....stages.types.history import as_parts
from ....stages.types.text import TextOptions, TextRequest
from ....transport.errors import ConfigError, InvalidRequest, PromptTooLong
from ...model.checks import check_token_id
from ..loading import max_length
from ..messages import ARGUMENTS, Media, Messages, as_raw_prompt, build_messages
from ..sequence import EMBEDDED, Prompt, Sequence
from ..tools.prompt import ToolPrompter, has_calls
from ..tools.syntax import Syntax
from .processor import MediaProcessor, lacks_bos
from .template import ChatTemplate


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
        eos = model.generation_config.eos_token_id
        self.eos = frozenset(eos if isinstance(eos, list) else [] if eos is None else [eos])
        added: Any = getattr(tokenizer, "get_added_vocab", dict)  # mistral-common's has none.
        self.added_tokens: dict[str, int] = added()
        self._templates = (
            ChatTemplate(tokenizer, options.chat_template_kwargs, takes_parts=False),
            ChatTemplate(media.stock, options.chat_template_kwargs, takes_parts=True),
        )
        self._prompter = cache(self._make_prompter)
        if options.chat_template_kwargs and not self._template(False).source:
            raise ConfigError("chat_template_kwargs: the model has no chat template")

    def prepare(self, request: TextRequest, arguments: Mapping[str, Any]) -> Prompt:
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
        template, tools = self._template(bool(media)), request.offered_tools
        settings, warnings = template.settings(request)
        if request.tools and request.tool_choice != "none" and not tools:
            warnings.append("tools: none can be called, as `choices` or `regex` decides the answer")
        if tools or has_calls(messages):
            prompter = self._prompter(None if request.raw else template)
            messages, shown = prompter.prepare(messages, tools, request.json_or_call)
            settings |= {"tools": shown} if shown else {}
        if self.media.renders_messages and not request.raw:
            if template.continues(settings):
                raise InvalidRequest("continue_final_message: the model has no chat template")
            prompt = [{**message, "content": as_parts(message["content"])} for message in messages]
            self._check_length(as_raw_prompt(prompt))
            make = partial(self._processed, prompt, media, request, warnings, continued=False)
            return make if media else make()
        chat = bool(template.source) and not request.raw
        if (request.messages or request.history) and not (chat or request.raw):
            raise InvalidRequest("messages: the model has no chat template; give it a `prompt`")
        text = template.render(messages, **settings) if chat else as_raw_prompt(messages)
        self._check_length(text)
        continued = not chat or template.continues(settings)
        if media:
            return partial(self._processed, text, media, request, warnings, continued=continued)
        special = lacks_bos(self.tokenizer, text) if template.takes_parts else not chat
        tokens = self.tokenizer(text, add_special_tokens=special, verbose=False).input_ids
        return Sequence(tokens, prompt_text=text, continued=continued, warnings=warnings)

    def call_syntax(self, request: TextRequest, has_media: bool) -> Syntax:
        """Return the syntax of calls that the request's prompt has shown to the model."""
        prompter = self._prompter(None if request.raw else self._template(has_media))
        return prompter.syntax(request.offered_tools, request.json_or_call is not None)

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
        self,
        prompt: str | Messages,
        media: Media,
        request: TextRequest,
        warnings: list[str],
        *,
        continued: bool,
    ) -> Sequence:
        sequence = self.media.sequence(prompt, self.media.decoded(media, request.video_fps))
        sequence.prompt_text = prompt if isinstance(prompt, str) else None
        sequence.continued, sequence.warnings = continued, warnings
        return sequence

    def _check_length(self, text: str) -> None:
        if len(text) > self.max_length * self._longest_token:  # Not worth tokenizing.
            raise _too_long(f"{len(text)} characters", self.max_length)

    def _template(self, has_media: bool) -> ChatTemplate:
        """Return the processor's chat template or the tokenizer's, whichever applies."""
        of_tokenizer, of_processor = self._templates
        usable = of_processor.source and (has_media or self.media.primary)
        return of_processor if usable else of_tokenizer

    def _make_prompter(self, template: ChatTemplate | None) -> ToolPrompter:
        render = template.sample if template and template.source else None
        eos = [text for text, id in self.added_tokens.items() if id in self.eos]
        return ToolPrompter(render, self.added_tokens, eos)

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


def _too_long(size: str, limit: int) -> PromptTooLong:
    return PromptTooLong(
        f"the prompt has {size}, and max_model_len is {limit} tokens, the answer included"
    )
