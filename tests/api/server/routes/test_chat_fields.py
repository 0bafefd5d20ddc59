"""The fields that real clients send with a chat. Answers are checked against openai's types."""

import json

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.openai_types import strictly
from tests.support.server import CHAT, embedded, events, refusal, user
from tests.support.text import Stock
from tests.support.tools import CALL, TEMPLATES, WEATHER, save_caller, saying

GREEDY = {"messages": user("Hello."), "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    thinking = "{% if enable_thinking is false %}(no thinking){% endif %}"
    template = thinking + TEMPLATES["tagged"].replace("use>", "tool_call>")
    template = template.replace('"tool":', '"name":').replace('"with":', '"arguments":')
    return save_caller(tmp_path_factory.mktemp("fields") / "tiny", template)


@pytest.fixture(scope="module")
def server(saved):
    stage = {"type": "text", "model": saved[0], "max_model_len": 400}
    with embedded({"stages": {"w": stage}}) as running:
        yield running


def whole(server, **fields):
    response = server.http.post(CHAT, json=GREEDY | fields)
    assert response.status_code == 200, response.text
    return strictly(ChatCompletion, response.json())


def chunks(server, **fields):
    with server.http.stream("POST", CHAT, json=GREEDY | fields | {"stream": True}) as response:
        *sent, last = events(response)
    assert last == "[DONE]"
    return [strictly(ChatCompletionChunk, chunk) for chunk in sent]


def test_calls_come_whole_and_streamed_and_can_be_sent_back(server, saved):
    asked = {"tools": [WEATHER], "max_tokens": 200, "seed": 1}
    with saying(saved[1], f"{CALL}\n{CALL}"):
        [choice] = whole(server, **asked).choices
        assert chunks(server, **asked)[-1].choices[0].finish_reason == "tool_calls"
        with server.openai.chat.completions.stream(model="pipeline", **GREEDY | asked) as stream:
            joined = stream.until_done().current_completion_snapshot.choices[0].message
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    assert [call[1:] for call in calls] == [("weather", '{"city": "Oslo"}')] * 2
    assert [(c.id, c.function.name, c.function.arguments) for c in joined.tool_calls] == calls
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    results = [{"role": "tool", "tool_call_id": call[0], "content": "Rain"} for call in calls]
    messages = [*user("Hello."), choice.message.to_dict(), *results]
    with saying(saved[1], "Rain.") as prompts:
        assert whole(server, **asked, messages=messages).choices[0].message.content == "Rain."
    assert f"{CALL}\n{CALL}<|im_end|><|im_start|>tool: Rain" in prompts[0]


def test_a_stage_that_cannot_call_answers_with_a_warning_unless_a_call_is_required(talking):
    body = {"messages": user("hello"), "tools": [WEATHER]}
    response = talking.http.post(CHAT, json=body)
    assert response.json()["warnings"] == ["tools: stage 'f' cannot call them"]
    assert json.loads(response.headers["x-omnistage-warnings"]) == response.json()["warnings"]
    told = refusal(talking.http.post(CHAT, json=body | {"tool_choice": "required"}))
    assert told == "tool_choice: stage 'f' cannot call tools"


def test_logprobs_equal_the_models_own_whole_and_streamed(server, saved):
    stock, asked = Stock(saved[0]), {"logprobs": True, "top_logprobs": 3}
    prompt = stock.chat(GREEDY["messages"])
    tokens, read = stock.greedy(prompt, 6), stock.tokenizer(prompt).input_ids
    with torch.no_grad():
        rows = stock.model(torch.tensor([read + tokens])).logits[0, len(read) - 1 : -1]
    top = rows.log_softmax(-1).topk(3).values
    [choice] = whole(server, **asked).choices
    parts = [chunk.choices[0].logprobs for chunk in chunks(server, **asked)]
    for entries in (choice.logprobs.content, [e for part in parts if part for e in part.content]):
        found = torch.tensor([[each.logprob for each in e.top_logprobs] for e in entries])
        torch.testing.assert_close(found, top, atol=1e-4, rtol=0)
        assert [e.logprob for e in entries] == found[:, 0].tolist()
        text = bytes(byte for e in entries for byte in e.bytes).decode(errors="replace")
        assert text == choice.message.content
    assert "without `logprobs" in refusal(server.http.post(CHAT, json=GREEDY | {"top_logprobs": 1}))


def test_a_completions_logprobs_point_into_its_text(server, saved):
    with saying(saved[1], " snow ☃ falls"):
        body = {"prompt": "Now", "logprobs": 0, "max_tokens": 20}
        [choice] = strictly(
            Completion, server.http.post("/v1/completions", json=body).json()
        ).choices
    found = choice.logprobs
    assert choice.text == " snow ☃ falls" and len(found.tokens) == len(found.token_logprobs) > 4
    for token, offset, top in zip(found.tokens, found.text_offset, found.top_logprobs, strict=True):
        assert token in top and (not token.isascii() or choice.text[offset:].startswith(token))


def test_reasoning_streams_before_the_text_and_is_counted_apart(server, saved):
    thought = "<think>\nLet me see, one by one.\n</think>"
    with saying(saved[1], f"{thought}\n\nYes."):
        asked = {"max_tokens": 60, "logprobs": True}
        answer, deltas = (
            whole(server, **asked),
            [c.choices[0].delta for c in chunks(server, **asked)],
        )
        [cut] = whole(server, max_tokens=8).choices
    [choice], thoughts = answer.choices, [getattr(d, "reasoning_content", "") for d in deltas]
    assert "".join(thoughts) == choice.message.reasoning_content == "Let me see, one by one."
    assert thoughts[0] and "".join(e.token for e in choice.logprobs.content) == "Yes."
    details = answer.usage.completion_tokens_details
    assert details.reasoning_tokens == len(saved[1](thought).input_ids)
    assert (cut.finish_reason, cut.message.content) == ("length", "")
    assert cut.message.reasoning_content.startswith("Let me")


def test_json_that_is_cut_ends_with_length(server):
    schema = {"type": "object", "properties": {"a_long_name": {}}, "required": ["a_long_name"]}
    wish = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    answer = whole(server, response_format=wish, max_tokens=2)
    assert answer.choices[0].finish_reason == "length" and "ran out" in answer.warnings[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"run": "7"}, "prompt_cache_key": "a", "safety_identifier": "a"},
        {"store": True, "service_tier": "flex", "prediction": {"content": "a"}, "tools": []},
        {"tool_choice": "auto", "parallel_tool_calls": True, "reasoning_effort": "high"},
        {"top_p": 0, "temperature": 1, "seed": -1},
        {"stream_options": {"include_obfuscation": False, "continuous_usage_stats": True}},
    ],
)
def test_fields_that_ask_for_the_same_answer_give_it(server, fields):
    assert whole(server, **fields).choices == whole(server).choices


def test_a_negative_seed_repeats_and_minus_one_does_not(server):
    def sampled(seed):
        return whole(server, seed=seed, temperature=5).choices[0].message.content

    assert sampled(-2) == sampled(-2) != sampled(-(2**63)) and sampled(-1) != sampled(-1)


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_a_request_can_turn_thinking_off(server, saved, fields):
    with saying(saved[1], "") as prompts:
        whole(server, **fields)
    assert prompts[0].startswith("(no thinking)")


def test_a_request_cannot_replace_the_template_and_is_told_of_unread_arguments(server):
    body = GREEDY | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "cannot set `chat_template`" in refusal(server.http.post(CHAT, json=body))
    [warning] = whole(server, chat_template_kwargs={"colour": 1}).warnings
    assert "chat_template_kwargs.colour: has no effect" in warning


def test_a_last_message_is_continued_and_one_without_content_is_read(server, saved):
    spoken = {"role": "assistant", "content": None, "audio": {"id": "a", "transcript": "Hi."}}
    messages = [*user("a"), spoken, *user("b"), {"role": "assistant", "content": "One, two,"}]
    with saying(saved[1], " three") as prompts:
        [choice] = whole(server, messages=messages, continue_final_message=True).choices
    assert "assistant: Hi." in prompts[0] and prompts[0].endswith("assistant: One, two,")
    assert choice.message.content == " three"


def test_a_prompt_beyond_the_context_has_openais_error_code(server):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.chat.completions.create(model="pipeline", messages=user("word " * 500))
    assert refused.value.code == "context_length_exceeded"


def test_an_openai_stage_passes_calls_reasoning_and_logprobs_through(server, saved):
    stage = {"type": "openai", "base_url": f"{server.url}/v1"}
    asked = {"tools": [WEATHER], "max_tokens": 99, "seed": 1, "logprobs": True, "top_logprobs": 2}
    with embedded({"stages": {"w": stage}}) as front:
        with saying(saved[1], f"<think>Hm, so.</think>I will look.{CALL}"):
            direct, passed = whole(server, **asked), whole(front, **asked)
        too_long = front.http.post(CHAT, json={"messages": user("word " * 500)})
    assert passed.choices[0].message == direct.choices[0].message
    tokens = [[e.token for e in each.choices[0].logprobs.content] for each in (passed, direct)]
    assert tokens[0] == tokens[1] and "".join(tokens[0]).startswith("I will look.")
    assert passed.choices[0].message.tool_calls
    assert passed.usage.completion_tokens_details == direct.usage.completion_tokens_details
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
