"""/v1/responses: OpenAI's Responses API. A response is a chat completion in other terms."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field, structs

from ...transport.errors import OmniError
from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, named_event
from ..errors import APIError, as_api_error, check_supported, invalid
from ..request.bodies import OpenAIBody, parse, threaded_if_large
from ..request.items import Item, as_messages, chat_tool_choice, chat_tools
from ..response.items import Event, OutputItems
from ..store import Store
from .chat import Chat, start_chat
from .text import Update, joined

router = Router()
_LOGPROBS = "message.output_text.logprobs"
_GROUPS = ("file_search_call", "web_search_call", "computer_call_output", "code_interpreter_call")
# The others ask for details of hosted tools, and for what a response has in plain text anyway.
_INCLUDABLE = (*_GROUPS, "reasoning", "message")
_SHARED = ("temperature", "top_p", "parallel_tool_calls", "top_logprobs")  # With a chat.


class TextSettings(Struct, forbid_unknown_fields=True):
    """The form of the answer."""

    format: dict[str, Any] = field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct, forbid_unknown_fields=True):
    """How much the model reasons. Its reasoning is given whole, and never as a summary."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None


class ResponseRequest(OpenAIBody, kw_only=True):
    """A text or a list of items to answer."""

    no_ops: ClassVar = {
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
    }

    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    include: list[str] = []
    store: bool = True
    stream: bool = False
    # These cannot change the answer. `max_tool_calls` counts only calls of hosted tools.
    metadata: dict[str, str] = {}
    stream_options: dict[str, Any] | None = None
    service_tier: str | None = None
    max_tool_calls: int | None = None


class Stored(NamedTuple):
    """A response, and its whole conversation as one list of items for each turn, all as JSON.

    The turns are shared with the responses before it, but outlive them."""

    response: bytes
    turns: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return len(self.response) + sum(map(len, self.turns))


@router.add("POST", "/v1/responses", gives=(JSON, EVENTS))
async def create(call: Call, body: ResponseRequest) -> Any:
    """Answer a text or a conversation."""
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = [_dereferenced(call, item) for item in given]
    previous = body.previous_response_id
    turns = _stored(call, previous, "previous_response_id").turns if previous else ()
    earlier = await threaded_if_large(sum(map(len, turns)), _decoded, turns)
    messages = as_messages([*earlier, *items], body.instructions)
    if not messages:
        raise invalid("input", "it is empty; expected a text or a list of items")
    if body.reasoning and body.reasoning.effort:
        call.extras["reasoning_effort"] = body.reasoning.effort
    [updates] = await start_chat(call, _as_chat(body, messages))
    events = _events(call, body, updates, (*turns, msgspec.json.encode(items)))
    if body.stream:
        return Stream(_encoded(events))
    *_, (_, last) = [event async for event in events]
    return last["response"]


def _decoded(turns: tuple[bytes, ...]) -> list[Item]:
    return [item for turn in turns for item in msgspec.json.decode(turn)]


def _as_chat(body: ResponseRequest, messages: list[dict[str, Any]]) -> Chat:
    for name in body.include:
        check_supported("include", name.partition(".")[0], _INCLUDABLE)
    text = body.text or TextSettings()
    fields = {name: getattr(body, name) for name in (*OpenAIBody.__struct_fields__, *_SHARED)}
    fields |= {
        "messages": messages,
        "modalities": ["text"],
        "tools": chat_tools(body.tools),
        "tool_choice": chat_tool_choice(body.tool_choice),
        "response_format": {"type": text.format.get("type"), "json_schema": text.format},
        "verbosity": text.verbosity,
        "max_tokens": body.max_output_tokens,
        "logprobs": _LOGPROBS in body.include or bool(body.top_logprobs),
        "stream": body.stream,
    }
    # `params` may hold decoded files, which need no second check.
    return structs.replace(parse(fields | {"params": {}}, Chat), params=body.params)


def _head(call: Call, body: ResponseRequest) -> dict[str, Any]:
    """Return a response that has no output yet."""
    repeated = ("instructions", "previous_response_id", "max_output_tokens", "metadata", "store")
    return {name: getattr(body, name) for name in (*repeated, *_SHARED, "tool_choice", "user")} | {
        # The id is the key to the conversation, so it is not the call's id, which spans have.
        "id": f"resp_{secrets.token_hex(24)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": call.service.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "tools": [{"parameters": None, "strict": False} | tool for tool in body.tools],
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": body.text or TextSettings(),
        "reasoning": body.reasoning,
        "truncation": "disabled",
    }


async def _events(
    call: Call, body: ResponseRequest, updates: AsyncIterator[Update], turns: tuple[bytes, ...]
) -> AsyncIterator[Event]:
    """Yield the response's events. An error before the first update keeps its HTTP status."""
    response = _head(call, body)
    update = await anext(updates) if body.stream else joined([each async for each in updates])
    output = OutputItems(response["id"])
    yield "response.created", {"response": response}
    yield "response.in_progress", {"response": response}
    try:
        while True:
            for event in output.add(update):
                yield event
            if "finish_reason" in update:
                break
            update = await anext(updates)
    except OmniError as error:
        problem = {"code": "server_error", "message": as_api_error(error).problem.message}
        failure = {"status": "failed", "error": problem, "output": output.items}
        yield "response.failed", {"response": response | failure}
        return
    response = response | {"status": "completed", "output": output.items, "usage": _usage(call)}
    if update["finish_reason"] == "length":
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if body.store:
        turns = (*turns, msgspec.json.encode(output.items))
        _store(call, response["id"], Stored(msgspec.json.encode(response | call.warnings()), turns))
    yield f"response.{response['status']}", {"response": response | call.warnings()}


async def _encoded(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
    number = 0
    async for name, fields in events:
        yield named_event(name, fields | {"sequence_number": number})
        number += 1


def _usage(call: Call) -> dict[str, Any]:
    usage = call.usage()
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": call.reasoning_tokens()},
        "total_tokens": usage.total_tokens,
    }


def _store(call: Call, id: str, stored: Stored) -> None:
    try:
        call.service.responses.make_room(call.owner, stored.size)
    except OmniError as error:
        call.warn(f"the response was not stored: {error}")
    else:
        call.service.responses.put(call.owner, id, stored, stored.size)


def _holder(call: Call, id: str, param: str | None = None) -> Store:
    """Return the store that has a response. A conversation may go on in another pipeline."""
    for service in call.server.services.values():
        if service.responses.get(call.owner, id):
            return service.responses
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    raise APIError(404, code, f"there is no stored response {id!r:.100}", param)


def _stored(call: Call, id: str, param: str | None = None) -> Stored:
    stored: Stored = _holder(call, id, param).get(call.owner, id)
    return stored


def _dereferenced(call: Call, item: Item) -> Item:
    """Replace a reference with the output item that it names. An item's id has its response's."""
    if item.get("type", "message" if "role" in item else "item_reference") != "item_reference":
        return item
    id = str(item.get("id"))
    stored = _stored(call, "_".join(["resp", *id.split("_")[1:2]]), "input")
    for each in _decoded(stored.turns[-1:]):
        if each["id"] == id:
            return each
    raise APIError(404, "not_found", f"there is no stored item {id!r:.100}", "input")


@router.add("GET", "/v1/responses/{id}", covers_all=True)
async def retrieve(call: Call) -> Any:
    """Get a stored response."""
    return msgspec.Raw(_stored(call, call.http.path_params["id"]).response)


@router.add("DELETE", "/v1/responses/{id}", covers_all=True)
async def delete(call: Call) -> Any:
    """Delete a stored response."""
    id = call.http.path_params["id"]
    _holder(call, id).discard(call.owner, id)
    return {"id": id, "object": "response", "deleted": True}
