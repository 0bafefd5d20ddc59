"""A rerank stage gives a cross-encoder's scores, and also answers as a task stage does."""

import pytest
import torch

from omnistage import ConfigError, InvalidRequest, Request, SyncOrchestrator
from tests.support import embedding as models
from tests.support import together
from tests.support.embedding import assert_close, predict, stage, texts

QUERY, *DOCUMENTS = texts(4, 3, 50, 1, 12, 51, 0)
LOGITS = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.cross_encoder(tmp_path_factory.mktemp("reranker"), **LOGITS)


@pytest.fixture(scope="module")
def omni(model):
    with SyncOrchestrator(stage(model, "rerank")) as omni:
        yield omni


def test_scores_equal_the_librarys_for_requests_that_run_together(omni, model):
    queries = texts(4, 5, 4, 20)
    results = together(omni, [Request({"query": q, "documents": DOCUMENTS}) for q in queries])
    for query, result in zip(queries, results, strict=True):
        assert_close(result["model"].scores, predict(model, query, DOCUMENTS))


def test_a_request_can_ask_for_scores_from_0_to_1(omni, model):
    result = omni.generate({"query": QUERY, "documents": DOCUMENTS, "function_to_apply": "sigmoid"})
    expected = predict(model, QUERY, DOCUMENTS, activation_fn=torch.nn.Sigmoid())
    assert_close(result["model"].scores, expected)


def test_a_long_pair_is_cut_with_a_warning(omni, model):
    documents = texts(2, 500)
    result = omni.generate({"query": QUERY, "documents": documents})
    assert_close(result["model"].scores, predict(model, QUERY, documents))
    assert result["model"].tokens == 4 + 2 + 3 + 128
    assert "documents: item 1 is cut to the 128 tokens" in result.warnings[0]


def test_a_text_or_a_pair_gets_what_a_task_stage_gives(omni, model):
    pair = {"text": QUERY, "text_pair": DOCUMENTS[0]}
    requests = [
        {"prompt": QUERY},
        pair,
        pair | {"top_k": 1},
        pair | {"function_to_apply": "none"},
        {"text": QUERY, "text_pair": "a " * 200, "truncation": True},
    ]
    with SyncOrchestrator(stage(model, "task")) as task:
        for request in requests:
            got, expected = (each.generate(request)["model"] for each in (omni, task))
            best = {"label": expected.label, "score": pytest.approx(expected.score, abs=2e-5)}
            assert {"label": got.label, "score": got.score} == best
            assert got.value == ([best] if isinstance(expected.value, list) else best)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"query": "a"}, "missing 'documents'"),
        ({"query": "", "documents": ["a"]}, "query: it is empty"),
        ({"query": "a", "documents": []}, "documents: expected `array` of length >= 1"),
        ({"query": "a", "documents": "a"}, "documents: expected `array"),
        ({"query": "a", "documents": ["a"], "top_k": 1}, "'top_k' cannot go with 'query'"),
        ({"text": "a", "documents": ["a"]}, "'documents' cannot go with 'text'"),
        ({"text": "a", "text_pair": "a " * 200}, "longer than the 128 tokens"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(omni, inputs, message):
    with pytest.raises(InvalidRequest, match=message):
        omni.generate(inputs)


def test_a_model_without_one_trained_score_is_refused(tmp_path):
    for model, message in [
        (models.cross_encoder(tmp_path / "moods", ("sad", "glad")), "2 labels"),
        (models.embedder(tmp_path), "the checkpoint lacks 2 weights"),
    ]:
        with pytest.raises(ConfigError, match=message), SyncOrchestrator(stage(model, "rerank")):
            pass
