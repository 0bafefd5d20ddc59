"""What chat and completions share: the sampling fields, and a response with several choices."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, structs

from ..call import Call
from ..endpoint import Stream, event
from ..errors import APIError, invalid
from ..request.bodies import OpenAIBody
from ..request.building import RequestBuilder

# The fields of one choice in one chunk of a stream. A choice's last update has `finish_reason`.
Update = dict[str, Any]


class StreamOptions(Struct):
    """Options for a streamed response. No other field of this object changes an answer."""

    include_usage: bool = False


class TextBody(OpenAIBody, kw_only=True):
    """The fields of both routes that generate text."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # The `object` of a whole response, and of a chunk.

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None

    def put_sampling(self, builder: RequestBuilder) -> None:
        for name in ("max_tokens", "temperature", "top_p"):
            builder.put(name, getattr(self, name))
        for name in ("presence_penalty", "frequency_penalty", "logit_bias"):
            builder.put_optional(name, getattr(self, name), 0, {})
        builder.put_optional("stop", [] if self.stop == "" else self.stop, [])

    def put_logprobs(self, builder: RequestBuilder, top: int) -> None:
        """Ask the stage that writes the answer for its tokens, each with `top` alternatives."""
        writer = builder.at(builder.target.output.origin)
        if not writer.declares("token_logprobs"):
            raise invalid("logprobs", f"stage {writer.stage!r} gives no log-probabilities")
        writer.put("token_logprobs", True, "logprobs")
        writer.put("top_logprobs", top or None)

    def whole(self, choice: Update) -> dict[str, Any]:
        """Convert a choice's joined updates to the fields that it has in a whole response."""
        return choice


def check_choices(call: Call, count: int) -> None:
    if count > (limit := call.service.options.max_n):
        raise APIError(400, "over_limit", f"n: {count} choices are over max_n, {limit}", "n")


async def respond(call: Call, body: TextBody, choices: list[AsyncIterator[Update]]) -> Any:
    """Stream the choices' updates, one choice after another, or join them into one response."""
    head = {"id": f"{body.id_prefix}-{call.id}", "object": body.objects[body.stream]}
    common = head | {"created": int(time.time()), "model": call.service.model}

    async def chunks() -> AsyncGenerator[bytes, None]:
        for index, updates in enumerate(choices):
            choice = {"index": index, "logprobs": None, "finish_reason": None}
            async for update in updates:
                warnings = call.warnings() if "finish_reason" in update else {}
                yield event(common | {"choices": [choice | update]} | warnings)
        if body.stream_options and body.stream_options.include_usage:
            yield event(common | {"choices": [], "usage": _usage(call)})
        yield b"data: [DONE]\n\n"

    if body.stream:
        return Stream(chunks())
    whole = []
    for index, updates in enumerate(choices):
        choice = body.whole(joined([update async for update in updates]))
        whole.append({"index": index, "logprobs": None} | choice)
    return common | {"choices": whole, "usage": _usage(call)} | call.warnings()


def joined(parts: list[Any]) -> Any:
    """Join updates as a client of the stream would: field by field, concatenating their values."""
    if isinstance(parts[0], dict):
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: joined([part[name] for part in parts if name in part]) for name in names}
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return parts[0][:0].join(parts) if isinstance(parts[0], str | bytes) else parts[0]


def _usage(call: Call) -> dict[str, Any]:
    usage = structs.asdict(call.usage())
    usage["prompt_tokens_details"] = {"cached_tokens": usage.pop("cached_tokens")}
    usage["completion_tokens_details"] = {"reasoning_tokens": call.reasoning_tokens()}
    return usage
