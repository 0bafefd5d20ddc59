"""From a request's JSON or form to a struct, and the fields that the struct does not name."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct, structs
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.types import Message

from ..stages.convert import convert
from ..transport.errors import InvalidRequest
from .errors import Refusal, invalid, unsupported

MAX_DEPTH = 64
MAX_FILES = 64
_ENVELOPES = ("extra_body", "extra_params")
File = Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
_decode = msgspec.json.Decoder(dict[str, Any]).decode
B = TypeVar("B", bound=Struct)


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


async def read(request: Request, kind: type[B], limit: int, takes_forms: bool) -> dict[str, Any]:
    request = _limited(request, limit)
    sent_as = request.headers.get("content-type", "").lower() if takes_forms else ""
    if sent_as.startswith("multipart/form-data"):
        return await _form(request, kind, limit)
    data = (await request.body()).removeprefix(b"\xef\xbb\xbf")
    # `curl -d` calls JSON a form too.
    if "urlencoded" in sent_as and not data.lstrip().startswith(b"{"):
        return await _form(request, kind, limit)
    try:
        fields = _decode(data or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"the body is not a JSON object: {error}") from None
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH:
        _check_depth(fields)
    return fields


def _limited(request: Request, limit: int) -> Request:
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise Refusal(413, "body_too_large", f"the body is over max_body, {limit} bytes")

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        check(received)
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


async def _form(request: Request, kind: type[Struct], limit: int) -> dict[str, Any]:
    """`a[]` and a repeated name make a list, `a[b]` a mapping, and a file its bytes."""
    fields: dict[str, Any] = {}
    async with request.form(max_files=MAX_FILES, max_part_size=limit) as form:
        for key in form:
            *outer, name = path = re.findall(r"[^\[\]]+", key) or [key]
            is_text = "prompt" in name or name in _text_fields(kind)
            values = [
                await each.read() if isinstance(each, UploadFile) else _typed(each, is_text)
                for each in form.getlist(key)
            ]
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


def _typed(text: str, is_text: bool) -> Any:
    """A form has only strings. Python's own spelling of a truth value is common in them."""
    if not is_text:
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(
                text.lower() if text in ("True", "False") else text or "null"
            )
    return text


def _check_depth(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        inner = (part for one in level for part in (one.values() if type(one) is dict else one))
        if not (level := [part for part in inner if type(part) in (dict, list)]):
            return
    raise Refusal(400, "invalid_json", f"the body nests deeper than {MAX_DEPTH} levels")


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
