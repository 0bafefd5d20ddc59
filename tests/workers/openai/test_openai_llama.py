"""The openai stage against llama.cpp's server, with SmolLM2 in float32."""

import threading

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.llama_cpp import write_gguf
from omnistage import (
    DeadlineExceeded,
    InvalidRequest,
    Request,
    StageError,
    SyncOrchestrator,
    TextDelta,
)
from tests.support import SMOL, eventually, together
from tests.support.llama_cpp import Server

pytestmark = pytest.mark.system
KEY, SLOTS, CONTEXT, TOKENS = "sk-llama", 2, 4096, 16
PROMPTS = ["Name three rivers.", "What is a lighthouse?", "Say hello in French."]
ENDLESS = {"f": {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}}


@pytest.fixture(scope="module")
def stock():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def greedy(stock):
    """Each prompt's text, and its counts of tokens, from transformers."""
    model, tokenizer = stock

    def write(prompt, raw=False):
        chat = [{"role": "user", "content": prompt}]
        template = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(prompt if raw else template, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        return tokenizer.decode(tokens, skip_special_tokens=True), length, len(tokens)

    return {prompt: write(prompt) for prompt in PROMPTS} | {"One, two": write("One, two", raw=True)}


@pytest.fixture(scope="module")
def weights(stock, tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "smol.gguf"
    write_gguf(*stock, path)
    yield path
    path.unlink()


def serving(weights, log):
    server = Server(weights, log, slots=SLOTS, context=CONTEXT, key=KEY)
    try:
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="module")
def server(weights):
    for server in serving(weights, weights.with_suffix(".log")):
        server.start()
        server.wait()
        yield server


@pytest.fixture
def unstarted(weights, tmp_path):
    yield from serving(weights, tmp_path / "log")


def pipeline(server, key=KEY, **options):
    stage = {"type": "openai", "base_url": server.url, "api_key_env": "KEY", "env": {"KEY": key}}
    defaults = {"max_tokens": TOKENS, "temperature": 0}
    return SyncOrchestrator({"stages": {"f": stage | {"defaults": defaults} | options}})


@pytest.fixture(scope="module")
def omni(server):
    with pipeline(server) as omni:
        yield omni


def busy(server):
    return sum(slot["is_processing"] for slot in server.slots())


def test_the_stream_equals_the_unstreamed_reply_and_transformers(omni, server, greedy):
    text, prompt_tokens, tokens = greedy[PROMPTS[0]]
    with omni.stream(PROMPTS[0]) as stream:
        *events, result = stream
    deltas, output = [e.text for e in events if isinstance(e, TextDelta)], result["f"]
    body = {"messages": [{"role": "user", "content": PROMPTS[0]}], "temperature": 0}
    whole = server.call("POST", "/v1/chat/completions", max_tokens=TOKENS, **body).json()
    assert "".join(deltas) == output.text == whole["choices"][0]["message"]["content"] == text
    assert len(deltas) > tokens // 2 and output.finish_reason == "length"
    assert (output.usage.prompt_tokens, output.usage.completion_tokens) == (prompt_tokens, tokens)
    assert omni.generate(PROMPTS[0])["f"].usage.cached_tokens == prompt_tokens - 1


def test_a_raw_prompt_is_continued_as_transformers_does(omni, greedy):
    assert omni.generate({"prompt": "One, two", "raw": True})["f"].text == greedy["One, two"][0]


def test_the_text_ends_before_a_stop_string(omni, greedy):
    text = greedy[PROMPTS[0]][0]
    stop = text[11:17]
    output = omni.generate(PROMPTS[0], params={"f": {"stop": stop}})["f"]
    assert (output.text, output.finish_reason) == (text.partition(stop)[0], "stop")


def test_the_seed_decides_sampled_text(omni):
    params = {"f": {"temperature": 1.5, "max_tokens": 10, "extra_body": {"cache_prompt": False}}}
    a, b, c = (omni.generate(PROMPTS[1], seed=n, params=params)["f"].text for n in (1, 1, 2))
    assert a == b != c


def test_the_text_keeps_to_a_json_schema(omni):
    fields = {"river": {"enum": ["Nile", "Rhine"]}, "long": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    params = {"f": {"json_schema": schema, "max_tokens": 100}}
    jsonschema.validate(omni.generate("Name a river.", params=params)["f"].json, schema)
    with pytest.raises(InvalidRequest, match="schema"):
        omni.generate("Name a river.", params={"f": {"json_schema": {"type": "river"}}})


def test_more_requests_than_slots_each_get_their_own_text(omni, greedy):
    texts = [result["f"].text for result in together(omni, PROMPTS)]
    assert texts == [greedy[prompt][0] for prompt in PROMPTS]


def test_a_prompt_beyond_the_context_is_refused_in_the_servers_words(omni):
    with pytest.raises(InvalidRequest, match=f"exceeds the available context size .{CONTEXT}"):
        omni.generate("word " * CONTEXT)


def test_a_wrong_key_is_refused(server):
    with pytest.raises(StageError, match="Invalid API Key"), pipeline(server, "sk-other") as omni:
        omni.generate("Hi")


def test_streams_run_side_by_side_and_leaving_them_frees_the_servers_slots(omni, server):
    with omni.stream("Hi", params=ENDLESS) as one, omni.stream("Ho", params=ENDLESS) as two:
        next(one), next(two)
        assert busy(server) == SLOTS
    eventually(lambda: not busy(server))
    assert all(slot["next_token"][0]["n_decoded"] < 1000 for slot in server.slots())


def test_a_timeout_frees_the_servers_slots_and_its_queue(omni, server):
    outcomes = together(omni, [Request("Hi", params=ENDLESS, timeout=1)] * (SLOTS + 1))
    assert [type(outcome) for outcome in outcomes] == [DeadlineExceeded] * (SLOTS + 1)
    eventually(lambda: not busy(server))
    assert omni.generate("Hi", params={"f": {"max_tokens": 1}})["f"].text
    eventually(lambda: not busy(server))


def test_a_late_server_is_waited_for_and_a_killed_one_fails_the_stream(unstarted):
    late = threading.Timer(1, unstarted.start)
    late.start()
    try:
        with pipeline(unstarted, start_wait=120, http_backoff=0.01) as omni:
            with omni.stream("Hi", params=ENDLESS) as events:
                next(events)
                unstarted.kill()
                with pytest.raises(StageError, match=f"{unstarted.url}: cannot connect"):
                    list(events)
            unstarted.start()
            unstarted.wait()
            assert omni.generate("Hi", params={"f": {"max_tokens": 1}})["f"].text
    finally:
        late.join()


def test_a_stream_goes_on_unbroken_when_a_killed_server_comes_back(unstarted):
    params = {"f": ENDLESS["f"] | {"max_tokens": 48}}
    unstarted.start()
    with pipeline(unstarted, start_wait=120, http_retries=10) as omni:
        with omni.stream(PROMPTS[0], params=params) as events:
            deltas = [next(events).text for _ in range(3)]
            unstarted.kill()
            unstarted.start()
            deltas += [event.text for event in events if isinstance(event, TextDelta)]
        assert any("id_task" in slot for slot in unstarted.slots())  # the second server wrote it
        assert "".join(deltas) == omni.generate(PROMPTS[0], params=params)["f"].text


@pytest.mark.parametrize("raw", [False, True])
def test_the_servers_log_probabilities_are_the_models(omni, stock, raw):
    model, tokenizer = stock
    params = {"raw": raw, "max_tokens": 4, "token_logprobs": True, "top_logprobs": 2}
    output = omni.generate("One, two", params={"f": params})["f"]
    chat = [{"role": "user", "content": "One, two"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    with torch.no_grad():
        logits = model(**tokenizer("One, two" if raw else prompt, return_tensors="pt")).logits
    expected = logits[0, -1].log_softmax(-1).topk(2).values.tolist()
    found = [each["logprob"] for each in output.token_logprobs[0]["top_logprobs"]]
    assert found == pytest.approx(expected, abs=0.02)
    assert "".join(each["token"] for each in output.token_logprobs) == output.text
