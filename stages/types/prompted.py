"""What the text and openai stage types share: a prompt or messages, and the `template` option."""

from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from string import Formatter
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct

from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Signature
from ..options.common import StageOptions
from ..options.convert import convert
from .tools import MAX_TOOLS, calls_in


class PromptedRequest(Struct, frozen=True, kw_only=True):
    """Arguments that mean the same to both stage types. They come after a subclass's own."""

    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """Up to 1,024 functions that the model [may call](tools.md), in OpenAI's form."""
    tool_choice: str | dict[str, Any] | None = None
    """`auto`, `none`, `required`, or one function, as in OpenAI's API. Default: `auto`."""
    parallel_tool_calls: bool | None = None
    """With `false`, an answer has at most one call."""
    token_logprobs: bool = False
    """Return the text's tokens and [their log-probabilities](text.md#log-probabilities) in OpenAI's
    form, also in each `TextDelta`."""
    stream_reasoning: bool = False
    """Stream the reasoning too, in the field `reasoning` of each `TextDelta`."""
    allow_partial: bool = False
    """Running out of tokens within reasoning, JSON or a call gives a warning, and not an error."""
    fit_history: bool = False
    """Drop a conversation's [oldest turns](sessions.md#long-conversations) if it outgrows the
    context, with a warning, and join neighbouring messages of one role. A session sets it."""


class PromptedOptions(StageOptions, frozen=True, kw_only=True):
    """The base class of the stage types that prompt a language model.

    This class adds no field, so that a subclass can also inherit from `ModelOptions`.
    """

    takes_references: ClassVar[bool] = True
    opens_paths: ClassVar[bool] = False
    # The struct that declares a request's inputs and parameters.
    request_type: ClassVar[Any]
    # Arguments that can stand for `prompt` and `messages`, but cannot fill a template.
    encoded_prompts: ClassVar[frozenset[str]] = frozenset()
    # Arguments that lose their usual meaning if the template has a field of the same name.
    shadowed_by_template: ClassVar[Collection[str]]

    if TYPE_CHECKING:
        template: str | None = None  # each subclass declares the field, with its own description

    @property
    def template_fields(self) -> frozenset[str]:
        return _fields_of(self.template or "{prompt}")

    def resolved(self, folder: Path) -> Self:
        try:
            named = all(field.isidentifier() for field in self.template_fields)
        except ValueError:
            named = False
        if not named:
            raise ConfigError(
                "template: a field is an input's name, as in {prompt}; write {{ and }} for braces"
            )
        return super().resolved(folder)

    def signature(self) -> Signature:
        """Take the request's arguments and the template's fields, but no prompt that is unread."""
        fields = self.template_fields
        names = fields.union(self.request_type.__struct_fields__)
        if "prompt" not in fields:
            names -= {"prompt", "messages"}
        if self.template is not None:
            names -= self.encoded_prompts - fields
        return Signature(names, fields - {"prompt"})

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        """Return the arguments as a `request_type`. A subclass adds its own checks."""
        own = {k: v for k, v in arguments.items() if k in self.request_type.__struct_fields__}
        for name in self.template_fields.intersection(self.shadowed_by_template):
            own.pop(name, None)
        request = convert(own, self.request_type, InvalidRequest)
        for message in request.messages or request.history or ():
            if "role" not in message or not (calls_in(message) or "content" in message):
                raise InvalidRequest("messages: each needs a `role` and a `content`")
            if not isinstance(message.get("content"), str | list | None):
                raise InvalidRequest("messages: a content is a string or a list of parts")
        if any(not str(token).isdecimal() for token in request.logit_bias or ()):
            raise InvalidRequest("logit_bias: its keys are token ids")
        return request

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        super().check_present(names, signature)
        prompts = {"prompt", "messages", *self.encoded_prompts}
        prompts |= signature.names & {"audio"}  # Speech can be a prompt by itself.
        if "prompt" in signature.names and prompts.isdisjoint(names):
            raise InvalidRequest("missing 'prompt' or 'messages'")


@cache
def _fields_of(template: str) -> frozenset[str]:
    return frozenset(field for _, field, _, _ in Formatter().parse(template) if field is not None)
