"""Checks that a reply is a whole answer to its request, and makes the stage's output of it."""

import secrets
from typing import Any

import msgspec
from msgspec import structs

from ...stages.types.openai import OpenAIRequest
from ...stages.types.tools import tools_of
from ...transport.errors import StageError
from .reply import Reply

STOP_REASONS = ("stop", "eos", "eos_token", "stop_sequence", "tool_calls")  # Servers' words differ.


def output_of(request: OpenAIRequest, reply: Reply, warnings: list[str]) -> dict[str, Any]:
    """Return the stage's output, and add to `warnings`."""
    is_cut = reply.finish_reason == "length"
    if not is_cut and reply.finish_reason not in STOP_REASONS:
        reason = reply.finish_reason
        raise StageError(f"the answer is incomplete: the finish reason is {reason!r:.60}")
    text, reasoning, problem = reply.text.whole, reply.splitter.reasoning, ""
    if is_cut and reply.calls:
        problem = "the tokens ran out within a call; raise max_tokens"
        reply.calls.popitem()
    elif reply.splitter.thinking or (is_cut and reasoning and not text):
        problem = (
            "the model was still reasoning, and gave no answer; raise max_tokens, or turn "
            "reasoning off in extra_body"
        )
    elif is_cut and request.json_schema is not None:
        problem = "the JSON was not complete; raise max_tokens"
    if problem and not request.allow_partial:
        raise StageError(problem)
    warnings += filter(None, [problem])
    calls = _calls(request, reply, is_cut)
    if request.token_logprobs and text and not reply.logprobs:
        raise StageError("token_logprobs: the server sent none")
    has_json = request.json_schema is not None and not (problem or calls)
    return {
        "text": text,
        "finish_reason": "length" if is_cut else "tool_calls" if calls else "stop",
        "usage": reply.usage and structs.asdict(reply.usage),
        "seed": request.seed,
        "reasoning": reasoning,
        "reasoning_tokens": reply.reasoning_tokens,
        "json": _parsed(text, Any, "the server did not keep to json_schema") if has_json else None,
        "tool_calls": calls,
        "token_logprobs": reply.logprobs if request.token_logprobs else None,
    }


def _calls(request: OpenAIRequest, reply: Reply, is_cut: bool) -> list[dict[str, Any]]:
    tools, calls = tools_of(request), []
    names = [tool["name"] for tool in tools.callable] if tools else []
    for id, name, parts in reply.calls.values():
        if name not in names:
            raise StageError(f"the server called {name!r:.140}, which is not among the `tools`")
        problem = f"the server's arguments for {name!r} are no JSON object"
        arguments = _parsed("".join(parts) or "{}", dict[str, Any], problem)
        calls.append({"id": id or secrets.token_hex(5)[:9], "name": name, "arguments": arguments})
    is_due = reply.finish_reason == "tool_calls" or (tools and tools.required and not is_cut)
    if is_due and not calls:
        raise StageError("the answer is incomplete: the server sent no call where one was due")
    return calls


def _parsed(text: str, kind: Any, problem: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StageError(f"{problem}: {error}") from None
