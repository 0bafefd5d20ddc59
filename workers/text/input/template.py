"""Renders messages with a model's chat template, under the stage's and the request's settings."""

import inspect
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from ....stages.types.history import as_parts
from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ..messages import ARGUMENTS, Messages, as_text

_FLAGS = ("add_generation_prompt", "continue_final_message")


class ChatTemplate:
    """The template of a tokenizer or of a processor, which may have none."""

    def __init__(self, owner: Any, settings: dict[str, Any], takes_parts: bool) -> None:
        self._owner, self._settings, self.takes_parts = owner, settings, takes_parts
        self.source = str(getattr(owner, "chat_template", None) or "")

    def settings(self, request: TextRequest) -> tuple[dict[str, Any], list[str]]:
        """Return the request's arguments for the template, and a warning for each unread one."""
        given, source = dict(request.chat_template_kwargs or {}), "" if request.raw else self.source
        for name in sorted(given.keys() & self._reserved) if given else ():
            raise InvalidRequest(f"chat_template_kwargs: a request cannot set `{name}`")
        unread = [f"chat_template_kwargs.{n}" for n in given if n not in _FLAGS and n not in source]
        if effort := request.reasoning_effort:
            ways = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            given = (read := {name: v for name, v in ways.items() if name in source}) | given
            unread += ["reasoning_effort"] * (not read and effort != "none")
        given |= {name: flag for name in _FLAGS if (flag := getattr(request, name)) is not None}
        return given, [f"{name}: has no effect, as no chat template reads it" for name in unread]

    def continues(self, settings: dict[str, Any]) -> bool:
        return bool((self._settings | settings).get("continue_final_message"))

    def render(self, messages: Messages, **settings: Any) -> str:
        """Render the messages. A tokenizer takes each content as text, and a processor as parts."""
        shaped = _as_named_parts if self.takes_parts else as_text
        messages = [{**message, "content": shaped(message["content"])} for message in messages]
        settings = (
            {"add_generation_prompt": not self.continues(settings)} | self._settings | settings
        )
        try:
            return str(self._owner.apply_chat_template(messages, **settings, tokenize=False))
        # For example, the roles do not alternate. Jinja passes on the errors of Python's operators.
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InvalidRequest(f"messages: the chat template refused them: {error}") from None

    def sample(self, messages: Messages, tools: list[dict[str, Any]] | None, asks: bool) -> str:
        """Render a conversation that only tests what the template does."""
        flags = {"add_generation_prompt": asks, "continue_final_message": False}
        return self.render(messages, **flags, **{"tools": tools} if tools else {})

    @cached_property
    def _reserved(self) -> set[str]:
        """The names that would replace the template or the messages, or change what is returned."""
        method = getattr(self._owner, "apply_chat_template", lambda: None)
        own = {*inspect.signature(method).parameters} - {*_FLAGS, "documents"}
        return own | {"self", "messages", "conversations", "tools", "tokenize", "chat_template"}


def _as_named_parts(content: Any) -> Any:
    """Give each part with media its kind as a key, which some templates read in place of `type`."""
    return [{p["type"]: "", **p} if p["type"] in ARGUMENTS else p for p in as_parts(content)]
