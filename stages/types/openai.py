"""The options, parameters and output of a stage that calls an OpenAI-compatible server."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Signature
from ..options.common import Count, Seconds, Seed, StageOptions
from ..options.convert import convert
from .template import check_template, fields_of
from .text import Penalty, Usage, Words, check_messages

# A text stage's parameters that OpenAI's API lacks, and that servers have under names of their own.
SERVERS_OWN = ("top_k", "min_p", "repetition_penalty", "ignore_eos")


class OpenAIRequest(Struct, frozen=True):
    """An openai stage's inputs and parameters. None leaves one to the server."""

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
    """The most tokens to write. Default: `256`."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """As in OpenAI's API. Default: the server's."""
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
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
    """How far it fixes the text is up to the server; llama.cpp reads its low 32 bits. Default: the
    request's."""
    json_schema: dict[str, Any] | None = None
    """Sent as a strict `response_format`. The server enforces it; the stage checks that the text is
    whole JSON."""
    extra_body: dict[str, Any] | None = None
    """The server's own fields, such as `top_k`, `min_p`, `ignore_eos` or `chat_template_kwargs`; it
    may ignore those it does not know. A null leaves that field out of the call."""
    history: list[dict[str, Any]] | None = None
    """Earlier messages, which go before `prompt`."""


class OpenAIOutput(Struct, frozen=True):
    text: str
    finish_reason: Literal["stop", "length"]
    usage: Usage | None  # None if the server reports none
    seed: int
    reasoning: str = ""
    json: Any = None


class OpenAIOptions(StageOptions, frozen=True, kw_only=True, tag="openai"):
    output_type: ClassVar[type[Struct]] = OpenAIOutput
    engine: ClassVar[str] = "omnistage.workers.openai.engine:OpenAIEngine"
    seeded: ClassVar[bool] = True

    base_url: str
    """What precedes `/chat/completions`; it usually ends in `/v1`. It has no user, password or
    query."""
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
    """Seconds without new text or reasoning. The wait for the first token counts; pings are not
    news."""
    http_retries: Annotated[int, Meta(ge=0)] = 3
    """Further tries after an [outage](remote.md#failures). `retries` is for the death of the
    stage's own process."""
    http_backoff: Annotated[float, Meta(ge=0, le=30)] = 0.5
    """Seconds before the first further try, less up to a quarter at random. It doubles each time,
    up to 30."""

    @property
    def subject(self) -> str:
        return f"{self.model} at {self.base_url}" if self.model else self.base_url

    @property
    def template_fields(self) -> frozenset[str]:
        return fields_of(self.template)

    def resolved(self, folder: Path) -> Self:
        # These errors repeat no value, since a misplaced key may be in it.
        if not _is_base_url(self.base_url):
            raise ConfigError(
                "base_url: expected http(s)://HOST[:PORT][/PATH], such as "
                "http://127.0.0.1:8000/v1, with no user, password or query"
            )
        if self.api_key_env is not None and not self.api_key_env.isidentifier():
            raise ConfigError("api_key_env: expected an environment variable's name, not the key")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or not re.fullmatch(
                r"[!-~]+( +[!-~]+)*", value
            ):
                raise ConfigError("headers: one has a name or a value that HTTP does not allow")
            if name.lower() == "authorization" and self.api_key_env:
                raise ConfigError("headers: Authorization cannot go with `api_key_env`")
        check_template(self.template)
        for name in SERVERS_OWN:
            if name in self.defaults and name not in self.template_fields:
                raise ConfigError(
                    f"defaults.{name}: is not in OpenAI's API; put it in `extra_body`, under the "
                    "name that your server has for it"
                )
        if self.start_wait >= self.init_timeout:
            raise ConfigError(f"start_wait: {self.start_wait:g} s needs a longer `init_timeout`")
        return super().resolved(folder)

    def signature(self) -> Signature:
        fields = self.template_fields
        unread = set() if "prompt" in fields else {"prompt", "messages"}
        names = fields.union(OpenAIRequest.__struct_fields__) - unread
        return Signature(names, fields - {"prompt"})

    def parse(self, arguments: Mapping[str, Any]) -> OpenAIRequest:
        parameters = OpenAIRequest.__struct_fields__
        own = {k: v for k, v in arguments.items() if k in parameters}
        for name in self.template_fields & {"image", "images", "json_schema", "history"}:
            own.pop(name, None)  # as in a text stage, the template takes these for itself
        request = convert(own, OpenAIRequest, InvalidRequest)
        if request.messages and (request.prompt is not None or request.raw):
            raise InvalidRequest("messages: cannot go with `prompt` or `raw`")
        if request.history and (request.messages or request.raw):
            raise InvalidRequest("history: cannot go with `messages` or `raw`")
        check_messages(request.messages or request.history or [])
        if request.image is not None and request.images is not None:
            raise InvalidRequest("image: cannot go with `images`")
        if any(not str(token).isdecimal() for token in request.logit_bias or ()):
            raise InvalidRequest("logit_bias: its keys are token ids")
        for name in ("image", "images", "json_schema"):
            if request.raw and getattr(request, name) is not None:
                raise InvalidRequest(f"{name}: cannot go with `raw`")
        owned = {"model", "prompt", "messages", "stream", "n"}
        owned |= set() if request.json_schema is None else {"response_format"}
        for name, value in (request.extra_body or {}).items():
            if name in owned:
                raise InvalidRequest(f"extra_body.{name}: is the stage's to set")
            if name in parameters and value is not None:
                raise InvalidRequest(f"extra_body.{name}: give it as the stage's own parameter")
        return request

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        super().check_present(names, signature)
        if "prompt" in signature.names and "prompt" not in names and "messages" not in names:
            raise InvalidRequest("missing 'prompt' or 'messages'")

    def output(self, fields: dict[str, Any]) -> OpenAIOutput:
        usage = fields.pop("usage")
        return OpenAIOutput(usage=usage and Usage(**usage), **fields)


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return whole and "@" not in parts.netloc and not re.search(r"[\s?#]", url)
