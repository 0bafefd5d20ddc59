"""Reads a JSON or form body within the limits, and parses it into a struct."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin
from urllib.parse import parse_qs

import anyio.to_thread
import msgspec
from msgspec import Meta, Struct, structs
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest
from starlette.types import Message

from ...orchestrator.results import Request
from ...stages.options.convert import convert
from ...stages.options.serving import ServeOptions
from ...transport.errors import InvalidRequest
from ..errors import APIError, invalid, unsupported

MAX_DEPTH, MAX_FILES, MAX_FIELDS = 64, 64, 1000
_TOO_DEEP = f"the body nests deeper than {MAX_DEPTH} levels"
_LARGE_BYTES = 2**16
_ENVELOPES = ("extra_body", "extra_params")
File = Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
_decode = msgspec.json.Decoder(dict[str, Any]).decode
B = TypeVar("B", bound=Struct)
T = TypeVar("T")


class RequestBody(Struct, kw_only=True):
    """The fields of every route that runs the pipeline."""

    seed: int | None = None
    params: dict[str, dict[str, Any]] = {}
    timeout: float | None = None
    priority: int | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=256)] | None = None

    def request(self, inputs: dict[str, Any], **changes: Any) -> Request:
        own = Request(
            inputs,
            seed=self.seed,
            params=self.params,
            timeout=self.timeout,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
        return structs.replace(own, **changes)


class OpenAIBody(RequestBody, kw_only=True):
    """The fields of every OpenAI route. Fields that it does not list are stage parameters."""

    # OpenAI's fields that the server does not apply, each with the values that ask for nothing.
    no_ops: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None
    user: str | None = None


async def threaded_if_large(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on a body of `size` bytes, in a thread if it would hold up other calls."""
    if size < _LARGE_BYTES:
        return work(*arguments)
    return await anyio.to_thread.run_sync(work, *arguments)


@dataclass
class BodyReader:
    """Receives one body as a dict, and refuses it once it is over `max_body` or `max_values`."""

    request: HTTPRequest
    kind: type[Struct]  # In a form, its text fields are not parsed as JSON.
    options: ServeOptions
    size: int = 0  # The bytes received so far.
    values: int = 0  # The JSON values and escapes counted so far.
    _uncounted: bytes = b""  # JSON that is too short to have too many values.

    async def read(self, headers: Mapping[str, str], takes_forms: bool) -> dict[str, Any]:
        self._check_size(int(headers.get("content-length", 0)))
        content_type = headers.get("content-type", "").lower() if takes_forms else ""
        try:
            if content_type.startswith("multipart/form-data"):
                return await self._multipart(HTTPRequest(self.request.scope, self._receive))
            data = (await self._whole()).removeprefix(b"\xef\xbb\xbf")
        except HTTPException as error:  # Starlette's form parser raises it.
            raise APIError(error.status_code, "invalid_request", error.detail) from None
        # `curl -d` labels JSON as a form too.
        is_form = "urlencoded" in content_type and not data.lstrip().startswith(b"{")
        return await threaded_if_large(self.size, self._urlencoded if is_form else self.json, data)

    def check_against(self, options: ServeOptions) -> None:
        """Hold the body that was read to other limits, which may be lower."""
        self.options = options
        self._check_size(self.size)
        self._add_values(0)
        if len(self._uncounted) > options.max_values:
            self._count_values(self._uncounted)

    async def _whole(self) -> bytes:
        """Receive all the bytes. Starlette's `body` would add 3% to a no-op request's time."""
        chunks = []
        while (message := await self._receive())["type"] == "http.request":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                return b"".join(chunks)
        raise ClientDisconnect

    async def _receive(self) -> Message:
        message = await self.request.receive()
        self.size += len(message.get("body", b""))
        self._check_size(self.size)
        return message

    def _check_size(self, size: int) -> None:
        if size > (limit := int(self.options.max_body)):
            raise APIError(413, "body_too_large", f"the body is over max_body, {limit} bytes")

    def _count_values(self, data: bytes) -> None:
        """Count JSON values before they are parsed, since a parser holds the GIL until it ends."""
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        in_string = 0
        for start in range(0, len(data), _LARGE_BYTES):
            segments = data[start : start + _LARGE_BYTES].split(b'"')
            syntax = b"".join(segments[in_string::2])
            in_string = (in_string + len(segments) - 1) % 2
            self._add_values(syntax.count(b",") + syntax.count(b"[") + syntax.count(b"{"))

    def _add_values(self, count: int) -> None:
        self.values += count
        if self.values > (limit := self.options.max_values):
            problem = f"the body has over max_values, {limit} JSON values or escapes"
            remedy = 'send many numbers as {"$array": URL}, and a large form as multipart'
            raise APIError(413, "body_too_large", f"{problem}; {remedy}")

    def json(self, data: bytes) -> dict[str, Any]:
        if len(data) > self.options.max_values:
            self._count_values(data)
        else:
            self._uncounted = data
        try:
            fields = _decode(data or b"{}")
        except (ValueError, RecursionError) as error:
            raise APIError(400, "invalid_json", f"the body is not a JSON object: {error}") from None
        return _shallow(fields) if data.count(b"{") + data.count(b"[") > MAX_DEPTH else fields

    def _urlencoded(self, data: bytes) -> dict[str, Any]:
        self._add_values(data.count(b"%"))  # An escape costs its parser as much as a value does.
        try:
            parts = parse_qs(data.decode(), True, errors="strict", max_num_fields=MAX_FIELDS)
        except ValueError as error:
            raise APIError(400, "invalid_request", f"the form cannot be read: {error}") from None
        return self._form(parts)

    async def _multipart(self, request: HTTPRequest) -> dict[str, Any]:
        parts: dict[str, list[Any]] = {}
        async with request.form(
            max_files=MAX_FILES, max_fields=MAX_FIELDS, max_part_size=int(self.options.max_body)
        ) as form:
            for key, part in form.multi_items():
                value = part if isinstance(part, str) else await part.read()
                parts.setdefault(key, []).append(value)
        return await threaded_if_large(self.size, self._form, parts)

    def _form(self, parts: dict[str, list[Any]]) -> dict[str, Any]:
        """Nest a form's fields: `a[]` or a repeated name makes a list, and `a[b]` a mapping."""
        fields: dict[str, Any] = {}
        for key, given in parts.items():
            if key.count("[") + key.count("]") > 2 * MAX_DEPTH:
                raise APIError(400, "invalid_json", _TOO_DEEP)
            *outer, name = path = re.findall(r"[^\[\]]+", key) or [key]
            is_text = "prompt" in name or name in _text_fields(self.kind)
            values = [v if is_text or isinstance(v, bytes) else self._typed(v) for v in given]
            parent = fields
            for step in outer:
                parent = parent.setdefault(step, {}) if isinstance(parent, dict) else parent
            if not isinstance(parent, dict) or name in parent:
                raise invalid(path[0], "the form gives it in two ways; keep one")
            parent[name] = values if key.endswith("[]") or len(values) > 1 else values[0]
        return _shallow(fields)

    def _typed(self, text: str) -> Any:
        """Parse a form's string as JSON if it is. Clients often write Python's True and False."""
        self._count_values(text.encode(errors="replace"))
        with suppress(ValueError, RecursionError):
            spelling = text.lower() if text in ("True", "False") else text
            return msgspec.json.decode(spelling or "null")
        return text


@cache
def _text_fields(kind: type[Struct]) -> set[str]:
    fields = (f for f in structs.fields(kind) if get_origin(f.type) is not dict)
    return {f.name for f in fields if str in (f.type, *get_args(f.type))}


def _shallow(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields`, or refuse them if they nest deeper than MAX_DEPTH."""
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (item for one in level for item in (one.values() if type(one) is dict else one))
        if not (level := [item for item in inner if type(item) in (dict, list)]):
            return fields
    raise APIError(400, "invalid_json", _TOO_DEEP)


def parse(fields: dict[str, Any], kind: type[B], strict: bool = True) -> B:
    """Convert fields to a struct. A null counts as an absent field."""
    try:
        given = {name: value for name, value in fields.items() if value is not None}
        return convert(given, kind, InvalidRequest, strict=strict)
    except InvalidRequest as error:
        named = re.match(r"([\w.\[\]]+): |missing `(\w+)`", str(error))
        param = named and (named[1] or named[2])
        raise APIError(400, "invalid_request", str(error), param) from None


def split_extras(
    fields: dict[str, Any], kind: type[OpenAIBody]
) -> tuple[OpenAIBody, dict[str, Any]]:
    """Parse an OpenAI body. Return it, and the fields that its struct does not name."""
    fields = {name: value for name, value in fields.items() if value is not None}
    while envelope := next((name for name in _ENVELOPES if name in fields), None):
        if not isinstance(inner := fields.pop(envelope), dict):
            raise invalid(envelope, "expected an object")
        for name, value in inner.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise invalid(name, f"it has another value in `{envelope}`")
    for name, allowed in kind.no_ops.items():
        value = fields.pop(name, None)
        # Types are compared too, since 0 == False.
        if value is not None and not any(type(value) is type(v) and value == v for v in allowed):
            raise unsupported(name, value, allowed)
    own = {name: fields.pop(name) for name in list(fields) if name in kind.__struct_fields__}
    return parse(own, kind), fields
