"""The rerank stage's engine, which scores documents against a query with a cross-encoder."""

from typing import Any

import numpy as np
import torch
from msgspec import structs
from sentence_transformers import CrossEncoder

from ...stages.types.embedding import RerankOptions, RerankRequest
from ...transport.errors import ConfigError, InvalidRequest
from .engine import EncoderEngine, Reading, Work

_FUNCTIONS = {"sigmoid": torch.nn.Sigmoid(), "none": torch.nn.Identity()}
# A request with `text` is read and answered as transformers' text-classification pipeline does it.
_CLASSIFY = Reading("classify")


class RerankEngine(EncoderEngine):
    """Gives what `CrossEncoder.predict` gives."""

    model_class = CrossEncoder
    output_feature = "scores"
    pipeline_task = "text-classification"

    def __init__(self, options: RerankOptions, threads: int) -> None:
        super().__init__(options, threads)
        if (labels := self.model.num_labels) != 1:
            raise ConfigError(f"model: it has {labels} labels, not one score; use `type: task`")
        self._forward([("Good morning.", "Hello.")], self._reading("text", RerankRequest()))
        self._announce("scores", {})

    def _work_of(self, request: RerankRequest) -> Work:
        if request.text is None:
            pairs = [(request.query, document) for document in request.documents or ()]
            return Work(request, "documents", pairs, self._reading("text", request))
        if not type(self.model.transformers_model).__name__.endswith("ForSequenceClassification"):
            raise InvalidRequest("text: this model takes only 'query' and 'documents'")
        is_regression = self.model.config.problem_type == "regression"
        request = structs.replace(
            request,
            truncation=bool(request.truncation),
            function_to_apply=request.function_to_apply or ("none" if is_regression else "sigmoid"),
        )
        text = request.text if request.text_pair is None else (request.text, request.text_pair)
        return Work(request, "text", [text], _CLASSIFY)

    def _features(self, inputs: list[Any], reading: Reading, settings: Any) -> Any:
        if reading != _CLASSIFY:
            return super()._features(inputs, reading, settings)
        # The library would apply a chat template, which the pipeline does not.
        how = {"padding": True, "truncation": True} | (settings or {}).get("text", {})
        return self.model.tokenizer([*map(self._as_text, inputs)], return_tensors="pt", **how)

    def _output_of(self, work: Work, rows: np.ndarray) -> dict[str, Any]:
        request = work.request
        function = _FUNCTIONS.get(request.function_to_apply, self.model.activation_fn)
        scores = function(torch.from_numpy(rows)).flatten().tolist()
        if work.reading != _CLASSIFY:
            return {"scores": scores}
        best = {"label": self.model.config.id2label[0], "score": scores[0]}
        is_list = request.top_k or request.text_pair is None
        return {"scores": scores, "value": [best] if is_list else best} | best
