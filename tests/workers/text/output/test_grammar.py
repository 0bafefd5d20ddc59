"""`json_schema` and `regex`. What is valid is for jsonschema and re to say."""

import json
import re

import jsonschema
import pytest
import torch
from transformers import AutoTokenizer

from omnistage import InvalidRequest, StageError, SyncOrchestrator
from tests.support import function, together
from tests.support.text import (
    SMALL_VOCAB,
    Stock,
    answers,
    ask,
    crash_at,
    save_tiny,
    serve,
    streamed,
    tokenizer_folder,
)

SCENES = {
    "type": "object",
    "properties": {
        "scenes": {
            "type": "array",
            "items": {"enum": ["a red sky", "the sea at night", "snow ☃"]},
            "minItems": 2,
            "maxItems": 4,
        },
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["scenes", "stars"],
    "additionalProperties": False,
}
DATE = " (19|20)[0-9]{2}-[01][0-9] (é|🙂){1,3}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("qwen"), vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def omni(model):
    with serve(model, device="cpu", inline=True) as omni:
        yield omni


def test_a_random_model_keeps_to_each_requests_grammar_in_a_shared_batch(omni, model):
    requests = [
        ask("Hi", seed, temperature=seed / 2, **form)
        for form in ({"json_schema": SCENES}, {"regex": DATE})
        for seed in range(5)
    ]
    *results, free = together(omni, [*requests, ask("Hi", max_tokens=12)])
    assert free["w"].token_ids == Stock(model).greedy("Hi", 12) and free["w"].json is None
    assert free.stats["w"].largest_batch == 11
    outputs = [result["w"] for result in results]
    for output in outputs[:5]:
        jsonschema.validate(output.json, SCENES)
        assert output.text == json.dumps(output.json, ensure_ascii=False)
    assert all(re.fullmatch(DATE, output.text) for output in outputs[5:])
    assert {output.finish_reason for output in outputs} == {"stop"}
    assert len({output.text for output in outputs}) > 3
    deltas, alone = streamed(omni, requests[8])
    assert len(deltas) > 3 and "".join(deltas) == alone.text == outputs[8].text


def test_the_json_feeds_an_edge(model):
    stages = {
        "w": {"type": "text", "model": model, "inline": True, "device": "cpu"},
        "f": function("echo", inputs={"prompt": "w.json.scenes"}, inline=True),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        result = omni.generate("Name some scenes.", params={"w": {"json_schema": SCENES}})
    jsonschema.validate(result["w"].json, SCENES)
    assert result["f"].value == result["w"].json["scenes"]


def test_a_text_that_is_cut_short_is_an_error_unless_it_is_valid(omni):
    cut, whole = answers(
        omni, ask("Hi", json_schema=SCENES, max_tokens=4), ask("Hi", regex="[a-z]+", max_tokens=4)
    )
    assert isinstance(cut, StageError) and "raise max_tokens" in str(cut)
    assert whole.finish_reason == "length" and re.fullmatch("[a-z]+", whole.text)


@pytest.mark.parametrize(
    ("params", "told"),
    [
        ({"regex": "(a"}, "(?s)regex: .*unclosed group"),
        ({"regex": "(?=a)b"}, "(?s)regex: .*look-around"),
        ({"json_schema": {"type": "thing"}}, "json_schema: .*thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "json_schema: .*absent"),
        ({"json_schema": {"const": b"bytes"}}, "json_schema: .*bytes"),
        ({"json_schema": {}, "regex": "a"}, "json_schema: cannot go with `regex`"),
        ({"regex": "a", "choices": ["a"]}, "choices: cannot go with `regex`"),
        ({"regex": "a", "stop": "b"}, "regex: cannot go with `stop`"),
        ({"json_schema": {}, "ignore_eos": True}, "cannot go with `stop` or `ignore_eos`"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(omni, params, told):
    (refusal,) = answers(omni, ask("Hi", **params))
    assert isinstance(refusal, InvalidRequest) and re.search(told, str(refusal))


def test_the_grammar_holds_across_a_crash(omni, monkeypatch):
    request = ask("Hi", 3, json_schema=SCENES, temperature=2)
    _, calm = streamed(omni, request)
    crash_at(monkeypatch, step=9)
    deltas, output = streamed(omni, request)
    assert omni.health()["w"][0].restarts == 1
    assert (output.token_ids, "".join(deltas)) == (calm.token_ids, calm.text)


def test_the_grammar_starts_after_a_reasoning_block(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(SMALL_VOCAB))
    tokenizer.add_tokens(["<think>", "</think>"])
    script = tokenizer("So<think> let me see</think>\n7", add_special_tokens=False).input_ids

    def recite(model):
        """Each token of the script calls for the next."""
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for weight in model.parameters():
            weight.data.zero_()
        model.model.norm.weight.data.fill_(1)
        model.model.embed_tokens.weight.data[script[:-1]] = torch.eye(32)[: len(script) - 1]
        model.lm_head.weight.data[script[1:]] = torch.eye(32)[: len(script) - 1]

    model = save_tiny("Qwen3", tmp_path, recite, SMALL_VOCAB)
    tokenizer.save_pretrained(model)
    with serve(model, device="cpu", inline=True) as omni:
        digit = {"json_schema": {"enum": [3, 7]}}
        chosen, prompted = answers(omni, ask("So", **digit), ask("So<think>", **digit))
    assert chosen.token_ids == script[1:] and prompted.token_ids == script[2:]
    assert [(o.reasoning, o.text, o.json) for o in (chosen, prompted)] == [
        ("let me see", "7", 7)
    ] * 2
