"""/v1/embeddings and /v1/rerank, as their usual clients call them."""

import base64
import io

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from tests.support import embedding as models
from tests.support.embedding import assert_close, encode, pictures, predict, stage, texts
from tests.support.server import content, embedded, png, refusal, serving, url_of

QUERY, *TEXTS = texts(4, 3, 30, 1, 12)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return models.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return models.cross_encoder(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def server(embedder, reranker):
    stages = {
        "embed": {"type": "embedding", "model": embedder},
        "rerank": {"type": "rerank", "model": reranker},
    }
    with embedded({"stages": stages}) as server:
        yield server


def embed(server, input, **fields):
    return server.http.post("/v1/embeddings", json={"input": input} | fields)


def rerank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"query": QUERY, "documents": TEXTS} | fields)


def vectors(response):
    """Check an answer against openai's own type, and return its embeddings."""
    data = CreateEmbeddingResponse.model_validate(response.json(), strict=True).data
    assert [each.index for each in data] == [*range(len(data))]
    return [each.embedding for each in data]


def test_floats_and_base64_hold_the_librarys_embeddings(server, embedder):
    expected, floats = encode(embedder, TEXTS), embed(server, TEXTS)
    assert_close(vectors(floats), expected)
    tokens = sum(len(text.split()) + 2 for text in TEXTS)
    assert floats.json()["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    data = embed(server, TEXTS, encoding_format="base64").json()["data"]
    assert_close([np.frombuffer(base64.b64decode(e["embedding"]), "<f4") for e in data], expected)


def test_the_openai_client_sets_dimensions_and_the_stages_parameters(server, embedder):
    answer = server.openai.embeddings.create(
        model="pipeline", input=QUERY, dimensions=8, extra_body={"prompt_name": "query"}
    )
    how = {"prompt_name": "query", "truncate_dim": 8, "normalize_embeddings": True}
    assert_close([each.embedding for each in answer.data], encode(embedder, [QUERY], **how))


def test_a_call_takes_as_many_inputs_as_openais_and_warns_of_truncation(server, embedder):
    given = texts(*[1, 2, 3] * 682, 2, 99)
    answer = embed(server, given)
    assert_close(vectors(answer), encode(embedder, given, batch_size=512))
    assert "item 2047 is cut" in answer.json()["warnings"][0]


def test_texts_and_pictures_keep_their_order(tmp_path):
    model, (first, second) = models.clip(tmp_path), pictures(2)
    given = [{"image": url_of(png(first))}, QUERY, url_of(png(second)), {"text": TEXTS[0]}]
    with embedded(stage(model)) as server:
        got = vectors(embed(server, given))
        assert "allow_media_from" in refusal(embed(server, {"image": f"{server.url}/a.png"}))
        assert "no stage for rerank" in refusal(rerank(server))
    assert_close(got[::2], encode(model, [first, second]), 1e-4)
    assert_close(got[1::2], encode(model, [QUERY, TEXTS[0]]), 1e-4)


@pytest.mark.parametrize(
    ("input", "fields", "message"),
    [
        ([1, 2], {}, "check_embedding_ctx_length=False"),
        ([[1, 2], [3]], {}, "check_embedding_ctx_length=False"),
        ("", {}, "input: item 0 is empty"),
        ([], {}, "input: the list is empty"),
        (["a", None], {}, "input: item 1 is not a text"),
        (["a"] * 4097, {}, "over max_inputs"),
        (url_of(png(pictures(1)[0])), {}, "takes only `text`"),
        ("a", {"dimensions": 0}, "dimensions: expected `int` >= 1"),
        ("a", {"dimensions": 25}, "over the model's 24"),
        ("a", {"encoding_format": "int8"}, "base64"),
        ("a", {"prompt_name": "passage"}, "'query' or 'document'"),
        ("a", {"temperature": 1}, "unknown argument 'temperature'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_embeddings_call_is_refused_with_its_cause(server, input, fields, message):
    assert message in refusal(embed(server, input, **fields))


def test_rerank_orders_the_documents_by_the_librarys_scores(server, reranker):
    expected = predict(reranker, QUERY, TEXTS)
    results = rerank(server, model="pipeline", top_n=99).json()["results"]
    assert [each["index"] for each in results] == np.argsort(-expected).tolist()
    assert_close([each["relevance_score"] for each in results], np.sort(expected)[::-1])
    assert all(each.keys() == {"index", "relevance_score"} for each in results)


def test_rerank_takes_coheres_and_jinas_forms(server, reranker):
    documents = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
    answer = rerank(
        server, "/v2/rerank", documents=documents, top_n=2, return_documents=True
    ).json()
    best = np.argsort(-predict(reranker, QUERY, TEXTS))[:2]
    assert [each["document"] for each in answer["results"]] == [{"text": TEXTS[i]} for i in best]
    assert answer["usage"] == {"total_tokens": sum(len(t.split()) + 4 + 3 for t in TEXTS)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"documents": []}, "documents: the list is empty"),
        ({"documents": [{"title": "a"}]}, "missing `text`"),
        ({"query": ""}, "query: it is empty"),
        ({"top_n": -1}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_bad_rerank_call_is_refused_with_its_cause(server, fields, message):
    assert message in refusal(rerank(server, **fields))


def test_the_native_route_gives_the_array(server, embedder):
    body = {"inputs": QUERY, "outputs": ["embed"]}
    output = server.http.post("/v1/generate", json=body).json()["outputs"]["embed"]
    array = np.load(io.BytesIO(content(output["embedding"]["$array"])))
    assert_close(array, encode(embedder, QUERY))


@pytest.mark.system
def test_langchain_and_the_openai_client_work_against_a_real_model():
    from langchain_openai import OpenAIEmbeddings

    given = ["Where is the station?", "The train left early.", *texts(400)]
    expected = encode(models.MINILM, given)
    with serving(models.MINILM) as server:
        where = {"model": models.MINILM, "base_url": f"{server.url}/v1", "api_key": "none"}
        chain = OpenAIEmbeddings(**where, check_embedding_ctx_length=False)
        assert_close(chain.embed_documents(given), expected)
        assert_close(chain.embed_query(given[0]), expected[0])
        answer = server.openai.embeddings.create(model=models.MINILM, input=given)
        assert_close([each.embedding for each in answer.data], expected)
        assert_close(vectors(embed(server, given)), expected)


@pytest.mark.system
def test_a_real_cross_encoders_hub_id_serves_rerank():
    query, documents = (
        "Who wrote Hamlet?",
        ["Rain is wet.", "Shakespeare wrote Hamlet.", *texts(700)],
    )
    with serving(models.MARCO) as server:
        answer = rerank(server, model=models.MARCO, query=query, documents=documents, top_n=3)
    scores = {each["index"]: each["relevance_score"] for each in answer.json()["results"]}
    assert next(iter(scores)) == 1
    assert_close([scores[i] for i in range(3)], predict(models.MARCO, query, documents), 1e-4)
