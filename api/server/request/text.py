"""What chat and completions share: sampling fields, several choices, and usage."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..endpoint import event
from ..errors import Refusal
from ..response.answers import usage_of
from ..service import Call
from .bodies import OpenAIBody
from .building import Order

_SAMPLING = ("max_tokens", "temperature", "top_p")
_OFF_IF_EMPTY = ("presence_penalty", "frequency_penalty", "logit_bias", "stop")


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class TextBody(OpenAIBody, kw_only=True):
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


def put_sampling(order: Order, stage: str, body: TextBody) -> None:
    for name in _SAMPLING:
        order.put(stage, name, getattr(body, name))
    for name in _OFF_IF_EMPTY:
        value = getattr(body, name)
        if value or order.takes(stage, name):
            order.put(stage, name, [] if value == "" else value)


def check_choices(call: Call, count: int) -> None:
    if count > (limit := call.service.options.max_n):
        raise Refusal(400, "over_limit", f"n: {count} choices are over max_n, {limit}", "n")


def head(call: Call, prefix: str, kind: str) -> dict[str, Any]:
    made = {"created": int(time.time()), "model": call.service.model}
    return {"id": f"{prefix}-{call.id}", "object": kind, **made}


def usage(call: Call) -> dict[str, Any]:
    total = usage_of(call.runs)
    return {
        "prompt_tokens": total.prompt_tokens,
        "completion_tokens": total.completion_tokens,
        "total_tokens": total.total_tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
    }


async def chunks(
    call: Call, body: TextBody, head: dict[str, Any], choices: AsyncIterator[dict[str, Any]]
) -> AsyncGenerator[bytes, None]:
    async for choice in choices:
        warned = call.warned() if choice["finish_reason"] else {}
        yield event(head | {"choices": [choice]} | warned)
    if body.stream_options and body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": usage(call)})
    yield b"data: [DONE]\n\n"
