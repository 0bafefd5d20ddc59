"""Converts the Responses API's items and tools to a chat's messages and tools."""

from typing import Any

from ...stages.types.history import as_parts
from ..errors import APIError, invalid, unsupported

Item = dict[str, Any]
_ITEMS = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
_PARTS = ("input_text", "output_text", "refusal", "input_image", "input_audio")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


def as_messages(items: list[Item], instructions: str | None) -> list[dict[str, Any]]:
    """Convert items. One turn's reasoning, text and calls become one message of the assistant."""
    messages: list[dict[str, Any]] = []
    system = [{"type": "text", "text": instructions}] if instructions else []
    reasoning = ""
    for item in items:
        match item:
            case {"role": "system" | "developer", "content": content} if not messages:
                # Many chat templates take only one system message.
                system += as_parts(_content(content))
            case {"role": role, "content": content} if item.get("type", "message") == "message":
                messages.append({"role": role, "content": _content(content)})
                reasoning = reasoning if role == "assistant" else ""
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                texts = (part.get("text") for part in _mappings(parts or []))
                reasoning = "".join(text for text in texts if isinstance(text, str))
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                messages[-1].setdefault("tool_calls", []).append(call)
                messages[-1]["reasoning_content"] = reasoning
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
                reasoning = ""
            case _:
                raise _refusal(item.get("type", "message"), _ITEMS, "an item")
    return [{"role": "system", "content": system}, *messages] if system else messages


def _mappings(parts: Any) -> list[dict[str, Any]]:
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise invalid("input", "expected a text or a list of parts as an item's content")
    return parts


def _content(content: Any) -> Any:
    return content if isinstance(content, str) else [*map(_part, _mappings(content))]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text", "text": text} | {"refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": url}
        case {"type": "input_image", "file_id": str()}:
            raise invalid("input", "a picture's `file_id` is not supported; give its `image_url`")
        case {"type": "input_audio"}:
            return part
    raise _refusal(part.get("type"), _PARTS, "a part")


def _refusal(kind: Any, known: tuple[str, ...], what: str) -> APIError:
    if kind in known:
        return invalid("input", f"{what} of the type {kind!r} lacks one of its fields")
    return unsupported("input", kind, known, f" as the type of {what}")


def chat_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert function tools, and refuse by name those that only OpenAI's own service runs."""
    for tool in tools:
        if (kind := tool.get("type")) != "function":
            raise unsupported("tools", kind, ["function"], ", as the server runs no tools itself")
    functions = ({n: t[n] for n in _FUNCTION_FIELDS if t.get(n) is not None} for t in tools)
    return [{"type": "function", "function": function} for function in functions]


def chat_tool_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    match choice:
        case str():
            return choice
        case {"type": "function"}:
            return {"type": "function", "function": {"name": choice.get("name")}}
        case {"type": "allowed_tools"}:
            tools = choice.get("tools")
            allowed = chat_tools(_mappings(tools)) if isinstance(tools, list) else None
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": choice.get("mode"), "tools": allowed},
            }
    raise unsupported("tool_choice", choice.get("type"), ["function", "allowed_tools"])
