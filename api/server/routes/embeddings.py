"""/v1/embeddings turns texts and pictures into vectors, and /v1/rerank orders documents."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.routes.answers import Answer
from ...transport.errors import StageError
from ...transport.values.references import dereference
from ..call import Call
from ..endpoint import JSON, Router
from ..errors import APIError, invalid
from ..request.bodies import OpenAIBody, threaded_if_large
from ..request.building import RequestBuilder

router = Router()
_INPUT_SHAPES = 'a text, {"text": TEXT} or {"image": URL}'
_TOKEN_IDS = (
    "token ids belong to one tokenizer and would mean other words here; send text. For LangChain's "
    "OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class Embeddings(OpenAIBody, kw_only=True):
    """A text or a picture to embed, or a list of them."""

    input: str | dict[str, Any] | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None


class Document(Struct):
    """A document in its long form. Other fields, such as an id, are the client's own."""

    text: str


class Rerank(OpenAIBody, kw_only=True):
    """A query, and the documents to order by their relevance to it."""

    no_ops: ClassVar = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}

    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool = False


@router.add("POST", "/v1/embeddings")
async def embed(call: Call, body: Embeddings) -> Any:
    """Embed texts or pictures."""
    target = call.service.target("embeddings")
    given = body.input if isinstance(body.input, list) else [body.input]
    if given and all(isinstance(item, int | list) for item in given):
        raise invalid("input", _TOKEN_IDS)
    _check_count(call, "input", len(given))
    groups: dict[str, dict[int, Any]] = {}  # Texts and pictures are a request each.
    for index, item in enumerate(given):
        kind, value = await _decoded(call, index, item)
        groups.setdefault(kind, {})[index] = value
    answers = []
    for kind, items in groups.items():
        builder = RequestBuilder(call.observer, body, target)
        builder.put(kind, [*items.values()], "input")
        builder.put("dimensions", body.dimensions)
        builder.put_extras(call.extras)
        answers.append(await call.ask(builder))
    rows: dict[int, np.ndarray] = {}
    for answer, items in zip(answers, groups.values(), strict=True):
        rows.update(zip(items, await _rows(answer, len(items), ndim=2), strict=True))
    tokens = sum(map(_tokens, answers))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = {"object": "list", "model": call.service.model, "usage": usage} | call.warnings()

    def encoded() -> bytes:
        data = [_entry(index, rows[index], body.encoding_format) for index in range(len(rows))]
        return msgspec.json.encode(head | {"data": data})

    return Response(await threaded_if_large(len(rows) * rows[0].nbytes, encoded), media_type=JSON)


@router.add("POST", "/v1/rerank")
@router.add("POST", "/v2/rerank")
async def rerank(call: Call, body: Rerank) -> Any:
    """Order documents by their relevance to a query."""
    target = call.service.target("rerank")
    _check_count(call, "documents", len(body.documents))
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    builder = RequestBuilder(call.observer, body, target)
    builder.put("query", body.query)
    builder.put("documents", texts)
    builder.put_extras(call.extras)
    answer = await call.ask(builder)
    scores = await _rows(answer, len(texts), ndim=1)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist()
    ]
    head = {"id": f"rerank-{call.id}", "model": call.service.model}
    return head | {"results": results, "usage": {"total_tokens": _tokens(answer)}} | call.warnings()


def _check_count(call: Call, field: str, count: int) -> None:
    if not count:
        raise invalid(field, "the list is empty")
    if count > (limit := call.service.options.max_inputs):
        message = f"{field}: {count} items are over max_inputs, {limit}"
        raise APIError(400, "over_limit", message, field)


async def _decoded(call: Call, index: int, item: Any) -> tuple[str, Any]:
    """Return the stage's argument for one item of `input`, and the item's value."""
    if isinstance(item, str):
        item = {"image" if item.startswith("data:image/") else "text": item}
    match item:
        case {"text": ""}:
            raise invalid("input", f"item {index} is empty")
        case {"text": str(text)} if len(item) == 1:
            return "text", text
        case {"image": str(url)} | {"$image": str(url)} if len(item) == 1:
            return "image", await call.uploads.image("input", url)
    raise invalid("input", f"item {index} is not {_INPUT_SHAPES}")


async def _rows(answer: Answer, count: int, ndim: int) -> np.ndarray:
    """Wait for the stage's answer, which has a vector or a score for each of `count` items."""
    parts = [dereference(chunk) async for chunk in answer.chunks()]
    try:
        values = np.asarray(parts, "<f4")
        return values.reshape((count, values.shape[-1])[:ndim])
    except (TypeError, ValueError):
        wanted = f"{count} {'vectors' if ndim == 2 else 'scores'}"
        raise StageError(f"stage {answer.stage!r} did not give {wanted}") from None


def _tokens(answer: Answer) -> int:
    return getattr(answer.output, "tokens", 0)


def _entry(index: int, row: np.ndarray, format: str) -> msgspec.Raw:
    """Encode one embedding by itself, because an encoder holds the GIL until it ends."""
    values = row.tobytes() if format == "base64" else row.tolist()
    entry = {"object": "embedding", "index": index, "embedding": values}
    return msgspec.Raw(msgspec.json.encode(entry))
