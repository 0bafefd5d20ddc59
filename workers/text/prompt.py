"""From a request's inputs to its prompt's tokens: our template, then the model's chat template."""

from collections.abc import Mapping
from typing import Any

from ...stages.text import TextOptions, TextRequest
from ...transport.errors import ConfigError, InvalidRequest


class Prompter:
    def __init__(self, tokenizer: Any, options: TextOptions, max_length: int) -> None:
        if options.chat_template_kwargs and not tokenizer.chat_template:
            raise ConfigError("chat_template_kwargs: the model has no chat template")
        self._tokenizer = tokenizer
        self._options = options
        self._max_length = max_length
        self._max_characters = max_length * max(map(len, tokenizer.get_vocab()))

    def encode(self, request: TextRequest, arguments: Mapping[str, Any]) -> tuple[str, list[int]]:
        chat = bool(self._tokenizer.chat_template) and not request.raw
        if request.messages and not chat:
            raise InvalidRequest("messages: the model has no chat template; give it a `prompt`")
        absent = request.messages is None and request.prompt is None
        if absent and "prompt" in self._options.template_fields:
            raise InvalidRequest("missing 'prompt' or 'messages'")
        *earlier, last = request.messages or [{"role": "user", "content": request.prompt}]
        if self._options.template is not None:
            filled = self._options.template.format_map({**arguments, "prompt": last["content"]})
            last = {**last, "content": filled}
        messages = [*earlier, last]
        if self._options.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._options.system})
        if chat:
            text = self._tokenizer.apply_chat_template(
                messages,
                **{"add_generation_prompt": True, **self._options.chat_template_kwargs},
                tokenize=False,
            )
        else:
            text = "\n\n".join(message["content"] for message in messages)

        limit = f"max_model_len is {self._max_length} tokens, the answer included"
        if len(text) > self._max_characters:
            raise InvalidRequest(f"the prompt has {len(text)} characters, and {limit}")
        tokens = self._tokenizer(text, add_special_tokens=not chat, verbose=False).input_ids
        if len(tokens) >= self._max_length:
            raise InvalidRequest(f"the prompt has {len(tokens)} tokens, and {limit}")
        if not tokens:
            raise InvalidRequest("the prompt is empty")
        return text, tokens
