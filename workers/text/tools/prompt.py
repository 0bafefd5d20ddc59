"""Shows a model its tools, its earlier calls and their results."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from ....stages.types.tools import ToolCall, Tools, calls_in
from ....transport.errors import InvalidRequest
from ..messages import Messages, as_parts
from .grammar import can_enforce
from .syntax import PLAIN, Render, Syntax, learn, shows_tools

_LISTING = "You can call these functions:\n{}"
_HOW = (
    "\n\nTo call a function, answer in this form:\n"
    f"{PLAIN.head}the function's name{PLAIN.opening}{{its arguments}}{PLAIN.end}\n"
    "Its result then comes between <tool_response> and </tool_response>."
)


def has_calls(messages: Messages) -> bool:
    return any(message.get("tool_calls") or message["role"] == "tool" for message in messages)


class ToolPrompter:
    """Leaves to a chat template what it renders, and writes the rest into the messages' text.

    Without a `render`, there is no template."""

    def __init__(self, render: Render | None, added: Iterable[str], eos: Collection[str]) -> None:
        self._own = learn(render, added, eos) if render else None
        self._shows_tools = render is not None and shows_tools(render)
        self._takes_system = render is None or _takes_system(render)

    def syntax(self, tools: Tools | None, or_json: bool) -> Syntax:
        """Return the syntax of a request's calls. With `or_json`, the answer may be JSON."""
        own = self._own
        if own is None or (tools and not can_enforce(own, tools, or_json)):
            return PLAIN
        return own

    def prepare(
        self, messages: Messages, tools: Tools | None, or_json: bool
    ) -> tuple[Messages, list[dict[str, Any]] | None]:
        """Return the messages to render, and the tools to give to the template."""
        syntax = self.syntax(tools, or_json)
        is_own = syntax is self._own
        messages = _for_template(messages, syntax) if is_own else _as_plain_text(messages)
        if tools is None:
            return messages, None
        shown = [{k: v for k, v in each.items() if k != "strict"} for each in tools.shown]
        if is_own and self._shows_tools:
            return messages, [{"type": "function", "function": each} for each in shown]
        lines = "\n".join(json.dumps(each, ensure_ascii=False) for each in shown)
        listing, first = _LISTING.format(lines) + ("" if is_own else _HOW), messages[0]
        if first["role"] == "system":
            return [_with_text(first, "", f"\n\n{listing}"), *messages[1:]], None
        if self._takes_system:
            return [{"role": "system", "content": listing}, *messages], None
        return [_with_text(first, f"{listing}\n\n", ""), *messages[1:]], None


def _takes_system(render: Render) -> bool:
    messages = [{"role": "system", "content": "qzsystem"}, {"role": "user", "content": "Hello."}]
    try:
        return "qzsystem" in render(messages, None, True)
    except InvalidRequest:
        return False


def _for_template(messages: Messages, syntax: Syntax) -> Messages:
    """Put calls into the form that transformers' templates read, and name each result's tool."""
    names: dict[str, str] = {}
    prepared = []
    for message in messages:
        if calls := calls_in(message):
            names |= {call.id: call.name for call in calls}
            given = [call.as_openai() for call in calls]
            for call, each in zip(calls, given, strict=True):
                if not syntax.takes_json:
                    each["function"]["arguments"] = call.arguments
            message = message | {"tool_calls": given}
        elif message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message = {"name": name} | message
        prepared.append(message)
    return prepared


def _as_plain_text(messages: Messages) -> Messages:
    """Write calls into the assistant's text, and their results into one message from the user."""
    prepared: Messages = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if calls := calls_in(message):
            text = "\n" * bool(message["content"]) + "\n".join(map(_written, calls))
            message = _with_text({"role": "assistant", "content": message["content"]}, "", text)
        elif is_result:
            message = {"role": "user", "content": message["content"]}
            message = _with_text(message, "<tool_response>\n", "\n</tool_response>")
        if after_result and message["role"] == "user":  # Many templates need roles to alternate.
            earlier = _with_text(prepared.pop(), "", "\n")["content"]
            message = message | {"content": earlier + as_parts(message["content"])}
        prepared.append(message)
        after_result = is_result
    return prepared


def _written(call: ToolCall) -> str:
    return f"{PLAIN.head}{call.name}{PLAIN.opening}{call.arguments_json}{PLAIN.end}"


def _with_text(message: dict[str, Any], before: str, after: str) -> dict[str, Any]:
    """Return the message with text around its content. Neighbouring texts become one part."""
    parts: list[dict[str, Any]] = []
    for part in (*as_parts(before), *as_parts(message["content"]), *as_parts(after)):
        if parts and part["type"] == parts[-1]["type"] == "text":
            part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    return message | {"content": [part for part in parts if part.get("text") != ""]}
