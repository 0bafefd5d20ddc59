"""Embedding, rerank and task stages on the device, against the stock libraries on the CPU."""

import numpy as np
import pytest
from transformers import pipeline

from omnistage import Request, SyncOrchestrator
from tests.gpu.support import all_results
from tests.support import embedding, generators, task_models
from tests.support.task import TEXTS, asking, batches, inline

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_embedder_batches_and_equals_stock(device, dtype, tmp_path):
    model, texts = embedding.embedder(tmp_path), embedding.texts(3, 30, 1, 12, 31, 4)
    with SyncOrchestrator(embedding.stage(model, device=device, dtype=dtype)) as omni:
        results = all_results(omni, [Request(text) for text in texts * 4])
    assert max(result.stats["model"].largest_batch for result in results) > 1
    got = [result["model"].embedding for result in results]
    embedding.assert_close(got, embedding.encode(model, texts * 4), TOLERANCES[dtype])


def test_a_reranker_equals_stock(device, tmp_path):
    model, (query, *documents) = embedding.cross_encoder(tmp_path), embedding.texts(4, 3, 50, 1)
    with SyncOrchestrator(embedding.stage(model, "rerank", device=device)) as omni:
        scores = omni.generate({"query": query, "documents": documents})["model"].scores
    embedding.assert_close(scores, embedding.predict(model, query, documents), 1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_classifier_batches_and_equals_stock(device, dtype, tmp_path):
    def scores(answer):
        return [each["score"] for each in sorted(answer, key=lambda each: each["label"])]

    model = task_models.saved("classifier", tmp_path)
    with inline(model, task="text-classification", device=device, dtype=dtype) as omni:
        results = all_results(omni, asking("text", TEXTS * 4, top_k=2))
    assert max(batches(results)) > 1
    expected = pipeline("text-classification", model, device="cpu")(TEXTS * 4, top_k=2)
    got = [scores(result["t"].value) for result in results]
    np.testing.assert_allclose(got, [*map(scores, expected)], rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["moonshine", "csm"])
def test_a_generating_model_shares_steps_and_answers_as_it_does_alone(device, name, tmp_path):
    """A GPU draws other random numbers than a CPU, so the reference is a lone request."""
    given = [generators.FAMILIES[name].request(i) for i in range(3)]
    requests = [Request(inputs, 1, {"t": params}) for inputs, params in given]
    with inline(generators.saved(name, tmp_path), device=device, dtype="float32") as omni:
        alone = [all_results(omni, [request])[0]["t"] for request in requests]
        results = all_results(omni, requests)
    assert max(batches(results)) > 1
    for result, own in zip(results, alone, strict=True):
        wanted = {"audio": own.audio.samples.reshape(-1)} if own.audio else {"text": own.text}
        generators.assert_output(result["t"], wanted, 1e-3)
