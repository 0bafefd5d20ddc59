"""Turns a chat's deltas into the Responses API's output items and stream events."""

from collections.abc import Iterator
from typing import Any

Event = tuple[str, dict[str, Any]]  # A name, and its fields.
# For each type of item that holds text: its id's prefix, and the type of its one part.
_TEXT_ITEMS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}


class OutputItems:
    """Builds one response's `items`. At most the last is open, and takes more text."""

    def __init__(self, response_id: str) -> None:
        self.items: list[dict[str, Any]] = []
        self._key = response_id.removeprefix("resp_")
        self._open: str | None = None  # The type of the open item.
        self._texts: list[str] = []
        self._logprobs: list[dict[str, Any]] = []

    def add(self, update: dict[str, Any]) -> Iterator[Event]:
        """Yield the events of one update of a chat's choice."""
        delta, reason = update["delta"], update.get("finish_reason")
        if thought := delta.get("reasoning_content"):
            yield from self._add_text("reasoning", thought, [])
        if (text := delta.get("content", "")) or (reason == "stop" and not self._has_message):
            yield from self._add_text(
                "message", text, update.get("logprobs", {}).get("content", [])
            )
        for call in delta.get("tool_calls", ()):
            yield from self._close("completed")
            yield from self._add_call(call["id"], **call["function"])
        if reason:
            yield from self._close("incomplete" if reason == "length" else "completed")

    @property
    def _has_message(self) -> bool:
        return any(item["type"] == "message" for item in self.items)

    def _event(self, name: str, /, **fields: Any) -> Event:
        """Return an event about the last item."""
        where = {} if "item" in fields else {"item_id": self.items[-1]["id"]}
        return f"response.{name}", {"output_index": len(self.items) - 1, **where, **fields}

    def _begin(self, prefix: str, fields: dict[str, Any]) -> Event:
        id = f"{prefix}_{self._key}_{len(self.items)}"
        self.items.append({"id": id, "status": "in_progress", **fields})
        return self._event("output_item.added", item=self.items[-1])

    def _end(self, status: str, **fields: Any) -> Event:
        self.items[-1] = self.items[-1] | {"status": status, **fields}
        return self._event("output_item.done", item=self.items[-1])

    def _add_call(self, id: str, name: str, arguments: str) -> Iterator[Event]:
        yield self._begin(
            "fc", {"type": "function_call", "call_id": id, "name": name, "arguments": ""}
        )
        yield self._event("function_call_arguments.delta", delta=arguments)
        yield self._event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._end("completed", arguments=arguments)

    def _add_text(self, kind: str, text: str, logprobs: list[dict[str, Any]]) -> Iterator[Event]:
        prefix, part = _TEXT_ITEMS[kind]
        if self._open != kind:
            yield from self._close("completed")
            self._open, self._texts, self._logprobs = kind, [], []
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._begin(prefix, {"type": kind, "content": [], **own})
            yield self._event("content_part.added", content_index=0, part=self._part(kind))
        self._texts.append(text)
        self._logprobs += logprobs
        scores = {"logprobs": logprobs} if kind == "message" else {}
        yield self._event(f"{part}.delta", content_index=0, delta=text, **scores)

    def _part(self, kind: str) -> dict[str, Any]:
        part = {"type": _TEXT_ITEMS[kind][1], "text": "".join(self._texts)}
        return (
            part | {"annotations": [], "logprobs": [*self._logprobs]} if kind == "message" else part
        )

    def _close(self, status: str) -> Iterator[Event]:
        if kind := self._open:
            self._open, part = None, self._part(kind)
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", content_index=0, **whole)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._end(status, content=[part])
