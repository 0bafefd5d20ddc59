"""Tool calls, as the text and openai stage types take and give them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ...transport.errors import InvalidRequest, unknown

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w.:-]{1,128}")
_CHOICES = "auto, none, required, or {type: function, function: {name: NAME}}"


class ToolCall(Struct, frozen=True):
    """A model's call of one of the request's `tools`."""

    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self.arguments), indent=0).decode()

    def as_openai(self, as_json: bool = True) -> dict[str, Any]:
        """Return the call in OpenAI's form. Most chat templates take its arguments as a mapping."""
        function = {
            "name": self.name,
            "arguments": self.arguments_json if as_json else self.arguments,
        }
        return {"id": self.id, "type": "function", "function": function}


class Tools(NamedTuple):
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

    shown: list[dict[str, Any]]  # Each has a `name`, a `description` and `parameters`.
    callable: list[dict[str, Any]]
    required: bool
    parallel: bool


def tools_of(request: Any) -> Tools | None:
    """Return the tools that a request offers, or None if it offers none or forbids calls."""
    if not request.tools and request.tool_choice is None:
        return None
    functions = [_function(tool, f"tools[{at}]") for at, tool in enumerate(request.tools or ())]
    for name, count in Counter(function["name"] for function in functions).items():
        if count > 1:
            raise InvalidRequest(f"tools: {count} of them have the name {name!r}")
    by_name, parallel = {f["name"]: f for f in functions}, request.parallel_tool_calls is not False
    names: list[Any] = list(by_name)
    match choice := request.tool_choice:
        case None | "auto" | "required":
            required = choice == "required"
        case "none":
            return None
        case {"type": "function"}:
            names, required, parallel = [_name_in(choice)], True, False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names, required = [*map(_name_in, allowed)], mode == "required"
        case _:
            raise InvalidRequest(f"tool_choice: expected {_CHOICES}")
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            raise InvalidRequest(f"tool_choice: {unknown('tool', name, by_name)}")
    if required and not names:
        raise InvalidRequest("tool_choice: it requires a call, and there are no `tools`")
    chosen = [by_name[name] for name in dict.fromkeys(names)]
    return Tools(functions, chosen, required, parallel) if chosen else None


def _name_in(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None


def _function(tool: Mapping[str, Any], where: str) -> dict[str, Any]:
    if (kind := tool.get("type", "function")) != "function":
        raise InvalidRequest(f"{where}: the type {kind!r:.80} is not supported; only `function` is")
    function = tool.get("function")
    if not isinstance(function, dict):
        raise InvalidRequest(f"{where}: expected {{type: function, function: {{name: NAME, …}}}}")
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise InvalidRequest(f"{where}: expected a `name` of 1 to 128 letters, digits and _.:-")
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InvalidRequest(f"{where}: expected the JSON Schema of an object as `parameters`")
    return function | {"description": function.get("description") or "", "parameters": schema}


def calls_in(message: Mapping[str, Any]) -> list[ToolCall]:
    """Read an assistant message's calls. Their arguments may be a mapping, or its JSON."""
    given, calls = message.get("tool_calls") or [], []
    for call in given if isinstance(given, list) else [given]:
        match call:
            case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
                arguments = rest.get("arguments") or {}
            case _:
                raise InvalidRequest("messages: each of `tool_calls` needs a function's `name`")
        try:
            if isinstance(arguments, str):
                arguments = msgspec.json.decode(arguments)
            arguments = msgspec.convert(arguments, dict[str, Any])
        except (msgspec.MsgspecError, RecursionError) as error:
            problem = f"the arguments of a call of {name[:128]!r} are no JSON object"
            raise InvalidRequest(f"messages: {problem}: {error}") from None
        calls.append(ToolCall(str(call.get("id") or ""), name, arguments))
    return calls


def assistant_message(text: str, calls: list[ToolCall]) -> dict[str, Any]:
    """Return an answer as a message in OpenAI's form, for the next request's `messages`."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    return message | {"tool_calls": [call.as_openai() for call in calls]} if calls else message
