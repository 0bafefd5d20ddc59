"""The embedding stage's engine, which turns texts and pictures into vectors."""

from typing import Any

import numpy as np
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize

from ...stages.options.schemas import UNREAD, schema_of
from ...stages.types.embedding import EmbeddingOptions, EmbeddingRequest, is_cross_encoder
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.values.media import as_input
from .engine import EncoderEngine, Work


class EmbeddingEngine(EncoderEngine):
    """Gives what `SentenceTransformer.encode` gives."""

    model_class = SentenceTransformer
    output_feature = "sentence_embedding"
    pipeline_task = "feature-extraction"

    def __init__(self, options: EmbeddingOptions, threads: int) -> None:
        super().__init__(options, threads)
        if is_cross_encoder(self._config):
            raise ConfigError("model: it is a cross-encoder, which needs `type: rerank`")
        self._kinds = [kind for kind in ("text", "image") if self.model.supports(kind)]
        if not self._kinds:
            raise ConfigError("model: it embeds neither texts nor pictures")
        self._normalizes = isinstance(self.model[-1], Normalize)
        # A first forward warms the model up, and tells the size that not every model declares.
        example = {"text": "Good morning.", "image": Image.new("RGB", (64, 64))}[self._kinds[0]]
        reading = self._reading(self._kinds[0], EmbeddingRequest())
        self._dimensions = self._forward([example], reading)[0].shape[1]
        pictures = schema_of(Image.Image | list[Image.Image])
        self._announce("embedding", {"image": pictures if "image" in self._kinds else UNREAD})

    def _work_of(self, request: EmbeddingRequest) -> Work:
        kind = "text" if request.image is None else "image"
        if kind not in self._kinds:
            raise InvalidRequest(f"{kind}: this model takes only `{self._kinds[0]}`")
        if (asked := request.dimensions or 0) > self._dimensions:
            raise InvalidRequest(f"dimensions: {asked} is over the model's {self._dimensions}")
        if request.normalize is False and self._normalizes:
            raise InvalidRequest("normalize: this model always normalises its embeddings")
        given = as_input("image", request.image) if kind == "image" else request.text
        inputs = given if isinstance(given, list) else [given]
        return Work(request, kind, inputs, self._reading(kind, request))

    def _output_of(self, work: Work, rows: np.ndarray) -> dict[str, Any]:
        request = work.request
        rows = rows[:, : request.dimensions or self.model.truncate_dim]
        if request.normalize or (request.dimensions and self._normalizes):
            rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        is_list = isinstance(getattr(request, work.name), list)
        return {"embedding": np.ascontiguousarray(rows if is_list else rows[0])}
