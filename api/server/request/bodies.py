"""From a request's JSON or form to a struct, and the fields that the struct does not name."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args
from urllib.parse import parse_qs

import anyio.to_thread
import msgspec
from msgspec import Meta, Struct, structs
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.types import Message

from ...stages.options.convert import convert
from ...stages.options.serving import ServeOptions
from ...transport.errors import InvalidRequest
from ..errors import Refusal, invalid, unsupported

MAX_DEPTH = 64
MAX_FILES = 64
MAX_FIELDS = 1000
_LARGE_BYTES = 2**16
_ENVELOPES = ("extra_body", "extra_params")
File = Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
Salt = Annotated[str, Meta(min_length=1, max_length=256)]
_decode = msgspec.json.Decoder(dict[str, Any]).decode
B = TypeVar("B", bound=Struct)
T = TypeVar("T")


class OpenAIBody(Struct, kw_only=True):
    """Other fields are the stages' own parameters."""

    # OpenAI's fields that nothing here applies, and the values that ask for nothing.
    idle: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None
    user: str | None = None
    seed: int | None = None
    params: dict[str, dict[str, Any]] = {}
    timeout: float | None = None
    priority: int | None = None
    cache_salt: Salt | None = None


async def read(
    request: Request, kind: type[B], options: ServeOptions, takes_forms: bool
) -> tuple[dict[str, Any], int]:
    """Return the body's fields, and its size in bytes."""
    limit, values = int(options.max_body), _Values(options.max_values)
    body = _Limited(request, limit)
    request = Request(request.scope, body.receive)
    sent_as = request.headers.get("content-type", "").lower() if takes_forms else ""
    if not sent_as.startswith("multipart/form-data"):
        data = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        # `curl -d` calls JSON a form too.
        if "urlencoded" not in sent_as or data.lstrip().startswith(b"{"):
            return await sized(body.size, _json, data, values), body.size
        return await sized(body.size, _urlencoded, data, kind, values), body.size
    async with request.form(
        max_files=MAX_FILES, max_fields=MAX_FIELDS, max_part_size=limit
    ) as form:
        parts = {key: [await _content(each) for each in form.getlist(key)] for key in form}
    return await sized(body.size, _form, parts, kind, values), body.size


async def sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work on a body of `size` bytes: in a thread if it is large, so that no call waits."""
    if size < _LARGE_BYTES:
        return work(*arguments)
    return await anyio.to_thread.run_sync(work, *arguments)


class _Limited:
    """Receives a body, and refuses it as soon as it is over `max_body`."""

    def __init__(self, request: Request, limit: int) -> None:
        self._request, self._limit, self.size = request, limit, 0
        self._check(int(request.headers.get("content-length", 0)))

    async def receive(self) -> Message:
        message = await self._request.receive()
        self.size += len(message.get("body", b""))
        self._check(self.size)
        return message

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise Refusal(413, "body_too_large", f"the body is over max_body, {self._limit} bytes")


class _Values:
    """Counts a body's JSON values before they are parsed, since a parser holds the GIL."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def count(self, data: bytes) -> None:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        in_string = 0
        for start in range(0, len(data), _LARGE_BYTES):
            pieces = data[start : start + _LARGE_BYTES].split(b'"')
            syntax = b"".join(pieces[in_string::2])
            in_string = (in_string + len(pieces) - 1) % 2
            self.add(syntax.count(b",") + syntax.count(b"[") + syntax.count(b"{"))

    def add(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            problem = f"the body has over max_values, {self._limit} JSON values or escapes"
            remedy = 'send many numbers as {"$array": URL}, and a large form as multipart'
            raise Refusal(413, "body_too_large", f"{problem}; {remedy}")

    def may_be_over(self, data: bytes) -> bool:
        return len(data) > self._left


def _json(data: bytes, values: _Values) -> dict[str, Any]:
    if values.may_be_over(data):
        values.count(data)
    try:
        fields = _decode(data or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"the body is not a JSON object: {error}") from None
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        _check_depth(fields)
    return fields


def _urlencoded(data: bytes, kind: type[Struct], values: _Values) -> dict[str, Any]:
    values.add(data.count(b"%"))  # an escape costs its parser as much as a value does
    try:
        parts = parse_qs(data.decode(), True, errors="strict", max_num_fields=MAX_FIELDS)
    except ValueError as error:
        raise Refusal(400, "invalid_request", f"the form cannot be read: {error}") from None
    return _form(parts, kind, values)


async def _content(part: UploadFile | str) -> bytes | str:
    return await part.read() if isinstance(part, UploadFile) else part


def _form(parts: dict[str, list[Any]], kind: type[Struct], counted: _Values) -> dict[str, Any]:
    """`a[]` and a repeated name make a list, `a[b]` a mapping, and a file its bytes."""
    fields: dict[str, Any] = {}
    for key, given in parts.items():
        if key.count("[") + key.count("]") > 2 * MAX_DEPTH:
            raise _too_deep()
        *outer, name = path = re.findall(r"[^\[\]]+", key) or [key]
        is_text = "prompt" in name or name in _text_fields(kind)
        values = [v if is_text or isinstance(v, bytes) else _typed(v, counted) for v in given]
        home = fields
        for step in outer:
            home = home.setdefault(step, {}) if isinstance(home, dict) else home
        if not isinstance(home, dict) or name in home:
            raise invalid(path[0], "it is given in two ways")
        home[name] = values if key.endswith("[]") or len(values) > 1 else values[0]
    _check_depth(fields)
    return fields


@cache
def _text_fields(kind: type[Struct]) -> Collection[str]:
    return {f.name for f in structs.fields(kind) if str in (f.type, *get_args(f.type))}


def _typed(text: str, values: _Values) -> Any:
    """A form has only strings. Python's own spelling of a truth value is common in them."""
    values.count(text.encode(errors="replace"))
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text.lower() if text in ("True", "False") else text or "null")
    return text


def _check_depth(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (part for one in level for part in (one.values() if type(one) is dict else one))
        if not (level := [part for part in inner if type(part) in (dict, list)]):
            return
    raise _too_deep()


def _too_deep() -> Refusal:
    return Refusal(400, "invalid_json", f"the body nests deeper than {MAX_DEPTH} levels")


def parse(fields: dict[str, Any], kind: type[B], strict: bool = True) -> tuple[B, dict[str, Any]]:
    """A null is an absent field."""
    fields = {name: value for name, value in fields.items() if value is not None}
    extras: dict[str, Any] = {}
    if issubclass(kind, OpenAIBody):
        _unwrap(fields)
        for name, idle in kind.idle.items():
            if name in fields and not _among(value := fields.pop(name), idle):
                raise unsupported(name, value, idle)
        extras = {k: fields.pop(k) for k in list(fields) if k not in kind.__struct_fields__}
    try:
        return convert(fields, kind, InvalidRequest, strict=strict), extras
    except InvalidRequest as error:
        named = re.match(r"([\w.\[\]]+): |missing `(\w+)`", str(error))
        raise Refusal(
            400, "invalid_request", str(error), named and (named[1] or named[2])
        ) from None


def _among(value: Any, values: tuple[Any, ...]) -> bool:
    return any(type(value) is type(each) and value == each for each in values)  # 0 is not false


def _unwrap(fields: dict[str, Any]) -> None:
    while envelope := next((name for name in _ENVELOPES if name in fields), None):
        if not isinstance(inner := fields.pop(envelope), dict):
            raise invalid(envelope, "expected an object")
        for name, value in inner.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise invalid(name, f"it has another value in `{envelope}`")
