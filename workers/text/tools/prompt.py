"""Shows a model its tools, its earlier calls and their results."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from ....stages.types.history import as_parts
from ....stages.types.tools import ToolCall, Tools, calls_in
from ....transport.errors import InvalidRequest
from ..messages import Messages
from .grammar import can_enforce
from .syntax import PLAIN, Render, Syntax, learn, shows_tools

_LISTING = "You can call these functions:\n"
_HOW = (
    "To call a function, answer only in this form:\n"
    f"{PLAIN.head}...{PLAIN.opening}{{...}}{PLAIN.end}\n"
    "Once you have its result, use it to answer the user."
)
_FINAL = "Write your final answer as JSON that fits this schema:\n"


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
        self, messages: Messages, tools: Tools | None, answer: dict[str, Any] | None
    ) -> tuple[Messages, list[dict[str, Any]] | None]:
        """Return the messages to render, and the tools to give to the template.

        `answer` is the schema of the JSON that the model may write in place of a call."""
        syntax = self.syntax(tools, or_json=answer is not None)
        is_own = syntax is self._own
        messages = _for_template(messages, syntax) if is_own else _as_plain_text(messages)
        if tools is None:
            return messages, None
        shown = [{k: v for k, v in each.items() if k != "strict"} for each in tools.shown]
        notes, given = [], None
        if is_own and self._shows_tools:
            given = [{"type": "function", "function": each} for each in shown]
        else:
            notes = [_LISTING + "\n".join(map(_as_json, shown)), *[_HOW] * (not is_own)]
        if answer is not None:
            notes.append(_FINAL + _as_json(answer))
        return self._with_system(messages, "\n\n".join(notes)) if notes else messages, given

    def _with_system(self, messages: Messages, text: str) -> Messages:
        first, *rest = messages
        if first["role"] == "system":
            return [_joined(first, text), *rest]
        if self._takes_system:
            return [{"role": "system", "content": text}, *messages]
        return [_joined(first | {"content": text}, first["content"]), *rest]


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
            given = [call.as_openai(as_json=syntax.takes_json) for call in calls]
            message = message | {"tool_calls": given}
        elif message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message = {"name": name} | message
        prepared.append(message)
    return prepared


def _as_plain_text(messages: Messages) -> Messages:
    """Tell of each call and its result in the user's turn, so that the roles still alternate.

    A model that was not trained on calls would copy one that stood in its own last turn."""
    answered = {str(m.get("tool_call_id") or "") for m in messages if m["role"] == "tool"}
    calls: dict[str, ToolCall] = {}
    prepared: Messages = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if own := calls_in(message):
            calls |= {call.id: call for call in own if call.id}
            message = {"role": "assistant", "content": message["content"]}
            for call in (call for call in own if not call.id or call.id not in answered):
                text = f"{PLAIN.head}{call.name}{PLAIN.opening}{call.arguments_json}{PLAIN.end}"
                message = _joined(message, text, "\n")
            if not message["content"]:
                continue
        elif is_result:
            known = calls.get(str(message.get("tool_call_id")))
            what = f"{known.name} with {known.arguments_json}" if known else "a function"
            told = {"role": "user", "content": f"You called {what}, and it returned:"}
            message = _joined(told, message["content"], " ")
        if (is_result or after_result) and prepared and prepared[-1]["role"] == message["role"]:
            message = _joined(prepared.pop(), message["content"])
        prepared.append(message)
        after_result = is_result
    return prepared


def _joined(message: dict[str, Any], content: Any, gap: str = "\n\n") -> dict[str, Any]:
    """Return the message with more content. Neighbouring texts become one part."""
    parts = [*as_parts(message["content"] or None)]
    for part in as_parts(content):
        if parts and part["type"] == parts[-1]["type"] == "text":
            part = {"type": "text", "text": parts.pop()["text"] + gap + part["text"]}
        parts.append(part)
        gap = ""
    return message | {"content": parts}


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise InvalidRequest(f"tools: {error}") from None
