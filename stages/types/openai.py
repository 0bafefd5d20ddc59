"""The `openai` stage type, which calls an OpenAI-compatible server.

`OpenAIRequest` declares a request's arguments, `OpenAIOutput` its result, and `OpenAIOptions` the
config keys and the checks. The engine is in workers/openai/.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from ...transport.errors import ConfigError, InvalidRequest
from ..options.common import Count, Index, Seconds, Seed
from ..options.serving import is_http_url
from .prompted import PromptedOptions, PromptedRequest
from .text import SUMMARY_FIELDS, Penalty, Usage, Words
from .tools import ToolCall, assistant_message, tools_of

# OpenAI's API lacks these parameters of a text stage, and each server has its own names for them.
_NONSTANDARD = ("top_k", "min_p", "repetition_penalty", "ignore_eos")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_HEADER_VALUE = re.compile(r"[!-~]+( +[!-~]+)*")


class OpenAIRequest(PromptedRequest, frozen=True):
    """An openai stage's inputs and parameters. With None, the server decides."""

    prompt: str | None = None
    """A text, which goes to `/chat/completions` as the user's message."""
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    """A conversation, in place of `prompt`."""
    raw: bool = False
    """Send `prompt` to `/completions`, without the chat template. Not with pictures or
    `json_schema`."""
    image: Any = None
    """A PIL image or a `data:` URL, here or as a part of `messages`; it is sent as an RGB PNG.
    Other URLs are refused, so the server is never made to fetch one."""
    images: Any = None
    """A list of such pictures, in place of `image`."""
    max_tokens: Count | None = None
    """The most tokens to generate. Default: the server's."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """As in OpenAI's API. Default: the server's."""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """As in OpenAI's API. Default: the server's."""
    presence_penalty: Penalty | None = None
    """As in OpenAI's API. Default: the server's."""
    frequency_penalty: Penalty | None = None
    """As in OpenAI's API. Default: the server's."""
    logit_bias: dict[int | str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    """As in OpenAI's API, by the server's token ids."""
    stop: Words | list[Words] | None = None
    """As in OpenAI's API."""
    seed: Seed | None = None
    """The server decides how far a seed fixes the text; llama.cpp reads its low 32 bits. Default:
    the request's."""
    json_schema: dict[str, Any] | None = None
    """Sent as a strict `response_format`. The server enforces it; the stage checks that the text is
    complete JSON."""
    extra_body: dict[str, Any] | None = None
    """The server's own fields, such as `top_k`, `min_p`, `ignore_eos` or `chat_template_kwargs`; it
    may ignore those it does not know. A null leaves that field out of the call."""
    history: list[dict[str, Any]] | None = None
    """Earlier messages, which go before `prompt`."""
    top_logprobs: Index = 0
    """With `token_logprobs`, the number of alternatives to list for each token."""
    reasoning_effort: Words | None = None
    """As in OpenAI's API."""


_ARGUMENTS = OpenAIRequest.__struct_fields__


class OpenAIOutput(Struct, frozen=True):
    """An openai stage's result."""

    summary_fields: ClassVar = SUMMARY_FIELDS  # for `omnistage run`; see orchestrator/saving.py

    text: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage | None  # None if the server reports none
    seed: int
    reasoning: str = ""
    json: Any = None
    tool_calls: list[ToolCall] = []
    token_logprobs: list[dict[str, Any]] | None = None
    reasoning_tokens: int = 0
    dropped_messages: int | None = None  # by `fit_history`

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, with its calls, to add to a conversation."""
        return assistant_message(self.text, self.tool_calls)


class OpenAIOptions(PromptedOptions, frozen=True, kw_only=True, tag="openai"):
    """The config of an openai stage."""

    output_type: ClassVar[type[Struct]] = OpenAIOutput
    engine: ClassVar[str] = "omnistage.workers.openai.engine:OpenAIEngine"
    seeded: ClassVar[bool] = True
    forwarded_arguments: ClassVar[tuple[str, ...]] = ("extra_body",)
    request_type: ClassVar = OpenAIRequest
    shadowed_by_template: ClassVar = (
        "image",
        "images",
        "json_schema",
        *_ARGUMENTS[_ARGUMENTS.index("history") :],
    )

    base_url: str
    """The URL up to `/chat/completions`, which usually ends in `/v1`. It must have no user,
    password or query."""
    model: Words | None = None
    """The server's name for the model. Default: the server's only one."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Default: no key."""
    headers: dict[str, str] = {}
    """More headers for every call. They are part of the config, so keep secrets out of them."""
    system: str | None = None
    """As in a text stage."""
    template: str | None = None
    """As in a text stage."""
    start_wait: Annotated[float, Meta(ge=0, le=1e8)] = 10
    """Seconds to wait for the server [at the start](remote.md#the-start); less than
    `init_timeout`."""
    connect_timeout: Seconds = 10
    """Seconds to connect to the server, and to get its list of models."""
    read_timeout: Seconds = 300
    """The most seconds to wait for new text or reasoning, the first token included. A ping does not
    restart the clock."""
    http_retries: Annotated[int, Meta(ge=0)] = 3
    """How often to retry a call after an [outage](remote.md#failures). `retries` is for the death
    of the stage's own process."""
    http_backoff: Annotated[float, Meta(ge=0, le=30)] = 0.5
    """Seconds before the first retry, shortened at random by up to a quarter. The wait doubles with
    each retry, up to 30."""

    @property
    def subject(self) -> str:
        return f"{self.model} at {self.base_url}" if self.model else self.base_url

    def resolved(self, folder: Path) -> Self:
        # These errors do not repeat the value, because it may hold a misplaced API key.
        if not _is_base_url(self.base_url):
            raise ConfigError(
                "base_url: expected http(s)://HOST[:PORT][/PATH], such as "
                "http://127.0.0.1:8000/v1, with no user, password or query"
            )
        if self.api_key_env is not None and not self.api_key_env.isidentifier():
            raise ConfigError("api_key_env: expected an environment variable's name, not the key")
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise ConfigError("headers: one has a name or a value that HTTP does not allow")
            if name.lower() == "authorization" and self.api_key_env:
                raise ConfigError("headers: Authorization cannot go with `api_key_env`")
        options = super().resolved(folder)  # checks the template, whose fields are read next
        for name in _NONSTANDARD:
            if name in self.defaults and name not in self.template_fields:
                raise ConfigError(
                    f"defaults.{name}: is not in OpenAI's API; put it in `extra_body`, under the "
                    "name that your server has for it"
                )
        if self.start_wait >= self.init_timeout:
            raise ConfigError(f"start_wait: {self.start_wait:g} s needs a longer `init_timeout`")
        return options

    def parse(self, arguments: Mapping[str, Any]) -> OpenAIRequest:
        request: OpenAIRequest = super().parse(arguments)
        if request.messages and request.prompt is not None:
            raise InvalidRequest("messages: cannot go with `prompt`")
        if request.history and request.messages:
            raise InvalidRequest("history: cannot go with `messages`")
        if tools_of(request) and request.raw:
            raise InvalidRequest("tools: cannot go with `raw`")
        if request.top_logprobs and not request.token_logprobs:
            raise InvalidRequest("top_logprobs: has no effect without `token_logprobs`")
        if request.image is not None and request.images is not None:
            raise InvalidRequest("image: cannot go with `images`")
        for name in ("image", "images", "json_schema"):
            if request.raw and getattr(request, name) is not None:
                raise InvalidRequest(f"{name}: cannot go with `raw`")
        owned = {"model", "prompt", "messages", "stream", "n"}
        owned |= set() if request.json_schema is None else {"response_format"}
        for name, value in (request.extra_body or {}).items():
            if name in owned:
                raise InvalidRequest(f"extra_body.{name}: is the stage's to set")
            if name in _ARGUMENTS[: _ARGUMENTS.index("history") + 1] and value is not None:
                raise InvalidRequest(f"extra_body.{name}: give it as the stage's own parameter")
        return request

    def output(self, fields: dict[str, Any]) -> OpenAIOutput:
        usage = fields.pop("usage")
        calls = [ToolCall(**call) for call in fields.pop("tool_calls")]
        return OpenAIOutput(usage=usage and Usage(**usage), tool_calls=calls, **fields)


def _is_base_url(url: str) -> bool:
    return is_http_url(url) and "@" not in urlsplit(url).netloc and not re.search(r"[\s?#]", url)
