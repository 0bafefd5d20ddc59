"""The `embedding` and `rerank` stage types, which run the models of sentence-transformers.

Each type has a request struct, an output struct and an options struct. `EncoderOptions` holds what
the two share. The engines are in workers/embedding/.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from msgspec import Meta, Struct, structs
from PIL import Image

from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Signature
from ..options.common import Count, ModelOptions
from ..options.convert import convert
from ..options.quantization import check_quantization
from .task import task_of

MAX_INPUTS = 16_384  # In one request. With 4,096 dimensions, their embeddings take 256 MiB.
Texts = Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]


def is_cross_encoder(config: Mapping[str, Any]) -> bool:
    """Return whether a model's config.json is that of a classifier with one score for a text."""
    one_label = len(config.get("id2label") or ()) == 1
    pads = config.get("pad_token_id") is not None
    return one_label and pads and task_of(config) == "text-classification"


class EncoderRequest(Struct, frozen=True, kw_only=True):
    """The arguments of both stage types."""

    prompt_name: str | None = None
    """One of the model's [named prompts](embeddings.md#prompts), such as `query` or `document`.
    Default: the model's own default, if it has one."""
    truncation: bool | None = None
    """`false` refuses a text that is longer than the model reads. Default: the text is cut, with a
    warning."""


class EmbeddingRequest(EncoderRequest, frozen=True, kw_only=True):
    """The inputs and parameters of an embedding stage."""

    text: str | Texts | None = None
    """A text, or a list of texts."""
    prompt: str | Texts | None = None
    """Another name for `text`, so that a bare string works as the request."""
    image: Any = None
    """A picture or a list of pictures, for a model such as CLIP or SigLIP."""
    dimensions: Count | None = None
    """Keep only this many leading values. If the model normalises, they are normalised again.
    Default: all."""
    normalize: bool | None = None
    """Scale each embedding to unit length. Default: as the model's files say."""


class RerankRequest(EncoderRequest, frozen=True, kw_only=True):
    """The inputs and parameters of a rerank stage."""

    query: str | None = None
    """The text that each document is scored against."""
    documents: Texts | None = None
    """The texts to score."""
    function_to_apply: Literal["sigmoid", "none"] | None = None
    """`sigmoid` gives scores from 0 to 1, and `none` gives logits. Default: the model's own."""
    text: str | None = None
    """In place of `query` and `documents`: [one text to classify](embeddings.md#one-pair), as a
    task stage does."""
    prompt: str | None = None
    """Another name for `text`."""
    text_pair: str | None = None
    """The second text of the pair that `text` starts."""
    top_k: Count | None = None
    """With `text`, makes `value` a list, as transformers' pipeline does."""


class EmbeddingOutput(Struct, frozen=True):
    """An embedding stage's result. `embedding` is float32, with a row for each item of a list."""

    embedding: np.ndarray
    tokens: int = 0  # The tokens that the model read. Pictures have none.


class RerankOutput(Struct, frozen=True):
    """A rerank stage's result. The last three fields answer a request that gave `text`."""

    omits_unset: ClassVar[bool] = True  # See orchestrator/saving.py.

    scores: list[float]  # In the order of the documents.
    tokens: int = 0
    value: Any = None
    label: str | None = None
    score: float | None = None


class EncoderOptions(ModelOptions, frozen=True, kw_only=True):
    """The options of both stage types."""

    request_type: ClassVar[type[EncoderRequest]]
    streams_text: ClassVar[str | None] = None
    seeded: ClassVar[bool] = False
    keeps_heap: ClassVar[bool] = True
    opens_paths: ClassVar[bool] = False

    prompts: dict[str, str] = {}
    """[Named prompts](embeddings.md#prompts), over those in the model's files."""
    max_length: Count | None = None
    """The most tokens that the model reads of a text, or of a pair. Default: the model's own."""
    max_batch_size: Count = 128
    """Requests that a replica works on at once. A list of texts is one request."""
    max_batch_tokens: Count | None = None
    """The most tokens in one forward, with padding. A longer text runs alone, and a picture counts
    as 256. Default: `2048` on a CPU, else `16384`."""
    quantization: str | dict[str, Any] | None = None
    """`int8`, `int4`, `fp8`, or a back end with [its settings](text.md#quantization)."""

    def resolved(self, folder: Path) -> Self:
        check_quantization(self.quantization, self.load_kwargs)
        self.refuse_adapters()
        if "subfolder" in self.load_kwargs:
            raise ConfigError("load_kwargs.subfolder: sentence-transformers reads a model's root")
        return super().resolved(folder)

    def signature(self) -> Signature:
        return Signature(frozenset(self.request_type.__struct_fields__))

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        """Return the arguments as a `request_type`, with the value of `prompt` in `text`."""
        request: Any = convert(arguments, self.request_type, InvalidRequest)
        if request.prompt is None:
            return request
        if request.text is not None:
            raise InvalidRequest("'prompt' stands for 'text'; give one of them")
        return structs.replace(request, text=request.prompt, prompt=None)

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)


class EmbeddingOptions(EncoderOptions, frozen=True, kw_only=True, tag="embedding"):
    """The config of an embedding stage."""

    output_type: ClassVar[type[Struct]] = EmbeddingOutput
    request_type: ClassVar[type[EncoderRequest]] = EmbeddingRequest
    engine: ClassVar[str] = "omnistage.workers.embedding.embedder:EmbeddingEngine"

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        request = super().parse(arguments)
        if request.text is not None and request.image is not None:
            raise InvalidRequest("give 'text' or 'image', not both; each has its own embedding")
        if request.text == "":
            raise InvalidRequest("text: it is empty")
        if isinstance(request.text, list) and "" in request.text:
            raise InvalidRequest(f"text: item {request.text.index('')} is empty")
        if request.image is not None:
            images = request.image if isinstance(request.image, list) else [request.image]
            are_images = all(isinstance(image, Image.Image) for image in images)
            if not are_images or not 0 < len(images) <= MAX_INPUTS:
                raise InvalidRequest(f"image: expected a PIL image, or a list of 1 to {MAX_INPUTS}")
        return request

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        if {"text", "prompt", "image"}.isdisjoint(names):
            raise InvalidRequest("missing 'text' or 'image'")


class RerankOptions(EncoderOptions, frozen=True, kw_only=True, tag="rerank"):
    """The config of a rerank stage."""

    output_type: ClassVar[type[Struct]] = RerankOutput
    request_type: ClassVar[type[EncoderRequest]] = RerankRequest
    engine: ClassVar[str] = "omnistage.workers.embedding.reranker:RerankEngine"

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        request = super().parse(arguments)
        if request.query == "":
            raise InvalidRequest("query: it is empty")
        return request

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        if {"text", "prompt"}.isdisjoint(names):
            needed, refused = ["query", "documents"], ["text_pair", "top_k"]
        else:
            needed, refused = [], ["query", "documents", "prompt_name"]
        if missing := [name for name in needed if name not in names]:
            raise InvalidRequest(f"missing {' and '.join(map(repr, missing))}")
        if stray := [name for name in refused if name in names]:
            form = "'query'" if needed else "'text' or 'prompt'"
            raise InvalidRequest(f"{stray[0]!r} cannot go with {form}")
