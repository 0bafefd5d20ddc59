"""The Responses API. Every answer and event is checked against openai's types."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image

from tests.support.openai_types import strictly
from tests.support.server import ask, embedded, events, png, refusal, step, url_of, user
from tests.support.tools import CALL, WEATHER, save_caller, saying

ROUTE = "/v1/responses"
FLAT = {"type": "function", **WEATHER["function"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("responses") / "tiny")


@pytest.fixture(scope="module")
def server(saved):
    with embedded(saved[0]) as running:
        yield running


def create(server, **fields):
    response = server.http.post(ROUTE, json={"input": "Hello.", "temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def streamed(server, **fields):
    with server.http.stream(
        "POST", ROUTE, json={"input": "Hello.", "stream": True} | fields
    ) as sent:
        found = [strictly(ResponseStreamEvent, event) for event in events(sent)]
    assert [event.sequence_number for event in found] == list(range(len(found)))
    return found


def test_a_response_equals_the_chat_completion(server):
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, *user("Hello.")]
    chat = server.openai.chat.completions.create(
        model="tiny", messages=messages, max_tokens=5, temperature=0, logprobs=True
    )
    more = {"include": ["message.output_text.logprobs"], "metadata": {"run": "7"}}
    more["input"] = [{"role": "developer", "content": "Be kind."}, *user("Hello.")]
    response = create(server, instructions="Be brief.", max_output_tokens=5, **more)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == chat.usage.total_tokens
    tokens = [entry.token for entry in response.output[0].content[0].logprobs]
    assert tokens == [entry.token for entry in chat.choices[0].logprobs.content]
    assert response.metadata == {"run": "7"}


def test_reasoning_text_and_calls_are_items_whose_events_add_up_to_them(server, saved):
    with saying(saved[1], f"<think>It may rain today.</think>I will look.{CALL}"):
        found = streamed(server, tools=[FLAT], seed=1)
        whole = create(server, tools=[FLAT], seed=1)
        with server.openai.responses.stream(model="tiny", input="Hello.", tools=[FLAT]) as stream:
            assert stream.get_final_response().output_text == "I will look."
    kinds = [event.type.removeprefix("response.") for event in found]
    assert (kinds[:2], kinds[-1]) == (["created", "in_progress"], "completed")
    items = found[-1].response.output
    assert [item.type for item in items] == ["reasoning", "message", "function_call"]
    assert [e.item for e in found if e.type.endswith("output_item.done")] == items
    assert {e.item.status for e in found if e.type.endswith("item.added")} == {"in_progress"}
    deltas = [e for e in found if e.type.endswith(".delta")]
    joined = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in items]
    assert joined == ["It may rain today.", "I will look.", '{"city": "Oslo"}']
    assert [items[0].content[0].text, items[1].content[0].text, items[2].arguments] == joined
    assert [i.model_dump(exclude={"id"}) for i in whole.output] == [
        i.model_dump(exclude={"id"}) for i in items
    ]
    assert whole.usage.output_tokens_details.reasoning_tokens > 4


def test_a_stored_conversation_reads_as_the_same_items_sent_again(server, saved):
    with saying(saved[1], f"I will look.{CALL}"):
        first = create(server, tools=[FLAT], instructions="Only this turn.")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Rain"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    with saying(saved[1], "It rains.") as prompts:
        second = create(server, input=[result], previous_response_id=first.id)
        create(server, input=[*user("Hello."), *(i.to_dict() for i in first.output), result])
        create(server, input=[*user("Hello."), *references, result])
        assert server.openai.responses.retrieve(first.id).to_dict() == first.to_dict()
        server.openai.responses.delete(first.id)
        create(server, input="And then?", previous_response_id=second.id)
    assert prompts[0] == prompts[1] == prompts[2] and "Only this turn" not in prompts[0]
    assert "I will look." in prompts[0] and '"Oslo"}, and it returned: Rain' in prompts[0]
    assert prompts[3].startswith(f"{prompts[0]}It rains.")
    unstored = create(server, store=False, max_output_tokens=1)
    for id in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError) as refused:
            server.openai.responses.create(input="Hi", previous_response_id=id)
        assert refused.value.code == "previous_response_not_found"


def test_structured_output_parses(server):
    class Verdict(pydantic.BaseModel):
        warm: bool

    parsed = server.openai.responses.parse(model="tiny", input="Warm?", text_format=Verdict)
    assert parsed.output_parsed == Verdict.model_validate_json(parsed.output_text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools: 'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice: 'file_search' is not supported"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        ({"input": [{"type": "function_call"}]}, "lacks one of its fields"),
        ({"input": user([{"type": "input_file"}])}, "'input_file' is not supported"),
        ({"input": user([{"type": "input_image", "file_id": "a"}])}, "`file_id` is not"),
        ({"input": user(7)}, "a text or a list of parts"),
        ({"input": []}, "input: it is empty"),
        ({"input": "word " * 40_000}, "max_model_len"),
        ({"background": True}, "background: True is not supported"),
        ({"conversation": "conv_1"}, "conversation: 'conv_1' is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: .* is not supported"),
        ({"include": ["everything"]}, "include: 'everything' is not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "lacks its `schema`"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(server, fields, told, stream):
    with pytest.raises(openai.BadRequestError, match=told):
        server.openai.responses.create(input="Hi", stream=stream, extra_body=fields)


@pytest.fixture(scope="module")
def shared():
    """A server with two keys and a small store, whose stage tells a picture's size."""
    serve = {"routes": {"chat": {"stage": "f"}}, "max_stored_responses": "20KB"}
    with embedded({"stages": {"f": step("look")}, "serve": serve}, api_keys=["a", "b"]) as running:
        yield running


def test_a_picture_reaches_the_stage(shared):
    picture = {"type": "input_image", "image_url": url_of(png(Image.new("RGB", (3, 2))))}
    parts = [{"type": "input_text", "text": "What?"}, picture]
    assert create(shared, input=user(parts)).output_text == "What? (3, 2)"


def test_a_failure_in_mid_stream_is_a_failed_response(shared):
    *_, last = streamed(shared, input="raise")
    assert last.type == "response.failed" and "on purpose" in last.response.error.message


def test_the_store_is_bounded_and_keeps_keys_apart(shared):
    ids = [create(shared).id for _ in range(10)]
    assert refusal(ask(shared, "b", "GET", f"{ROUTE}/{ids[-1]}"), 404)
    assert ask(shared, "a", "GET", f"{ROUTE}/{ids[-1]}").json()["id"] == ids[-1]
    assert "max_stored_responses" in refusal(ask(shared, "a", "GET", f"{ROUTE}/{ids[0]}"), 410)
    assert "was not stored" in create(shared, input="long " * 5000).warnings[0]
