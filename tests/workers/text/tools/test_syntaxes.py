"""Calls in each template's own syntax. The template says what a call looks like, and jsonschema
says what is valid."""

import json

import jsonschema
import pytest

from omnistage import Request
from tests.support.text import answers, serve, streamed
from tests.support.tools import TEMPLATES, WEATHER, function, save_caller, saying

QUESTION = {"role": "user", "content": "Hello."}
UNIT = {"enum": ["m", "m s"], "type": "string"}
BOUNDED = function(
    "set",
    ["level"],
    note={"type": "string", "maxLength": 4},
    level={"type": "integer", "minimum": 1, "maximum": 20},
    unit={"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
    flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    at={"properties": {"x": {"const": 1}}, "type": "object", "additionalProperties": False},
)
BOUNDED["function"]["parameters"]["$defs"] = {"Unit": UNIT}
EMPTY = {"type": "function", "function": {"name": "set_all"}}
ALONE = {"bare"}  # Its template refuses a second call.


@pytest.fixture(scope="module", params=TEMPLATES)
def stage(request, tmp_path_factory):
    model, tokenizer = save_caller(tmp_path_factory.mktemp(request.param), request.param)
    with serve(model, device="cpu", inline=True, cuda_graphs=False) as omni:
        yield request.param, omni, tokenizer


def rendered(name, tokenizer, *calls, content=""):
    """Return an assistant's turn with these calls, as the template writes it."""
    encode = json.dumps if name == "joined" else dict
    made = [
        {"id": "abcDEF123", "function": {"name": tool, "arguments": encode(arguments)}}
        for tool, arguments in calls
    ]
    turn = {"role": "assistant", "content": content, "tool_calls": made}
    text = tokenizer.apply_chat_template([turn], tokenize=False)
    return text.removeprefix("<|im_start|>assistant: ").removesuffix("<|im_end|>")


def asking(seed=None, **params):
    return Request("Hello.", seed, {"w": {"max_tokens": 400, **params}})


def test_what_the_template_would_write_is_read_back_as_calls(stage):
    name, omni, tokenizer = stage
    calls = [("weather", {"city": ' "A" <b>\n}é', "days": 3}), ("set_all", {})]
    calls, content = (calls[:1], "") if name in ALONE else (calls, "I will look.")
    with saying(tokenizer, rendered(name, tokenizer, *calls, content=content)):
        deltas, output = streamed(omni, asking(tools=[WEATHER, EMPTY]))
    assert [(call.name, call.arguments) for call in output.tool_calls] == calls
    assert ("".join(deltas), output.text) == (content, content)
    assert output.finish_reason == "tool_calls"
    assert len({call.id for call in output.tool_calls}) == len(calls)


def test_a_random_models_calls_name_a_tool_and_fit_its_schema(stage):
    _, omni, _ = stage
    settings = {"tools": [BOUNDED, EMPTY], "tool_choice": "required", "parallel_tool_calls": False}
    outputs = answers(
        omni, *(asking(seed, temperature=5, top_k=0, **settings) for seed in range(12))
    )
    schemas = {"set": BOUNDED["function"]["parameters"], "set_all": {"const": {}}}
    calls = [call for output in outputs for call in output.tool_calls]
    assert len(calls) == 12 and {call.name for call in calls} == {*schemas}
    assert len({key for call in calls for key in call.arguments}) > 3
    for call in calls:
        jsonschema.validate(call.arguments, schemas[call.name])


def test_a_model_that_starts_to_call_an_unlisted_tool_calls_a_listed_one(stage):
    name, omni, tokenizer = stage
    with saying(tokenizer, rendered(name, tokenizer, ("rm", {"level": "all"}))):
        [output] = answers(omni, asking(tools=[BOUNDED], parallel_tool_calls=False))
    [call] = output.tool_calls
    assert call.name == "set"
    jsonschema.validate(call.arguments, BOUNDED["function"]["parameters"])


def test_tools_calls_and_results_reach_the_model_through_its_template(stage):
    name, omni, tokenizer = stage
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    turn = {"role": "assistant", "tool_calls": [{"id": "abcDEF123", "function": call}]}
    messages = [QUESTION, turn, {"role": "tool", "tool_call_id": "abcDEF123", "content": "Rain"}]
    with saying(tokenizer, "It rains.") as prompts:
        output = omni.generate({"messages": messages, "tools": [WEATHER]})["w"]
    assert (output.text, output.tool_calls, output.finish_reason) == ("It rains.", [], "stop")
    own = rendered(name, tokenizer, ("weather", {"city": "Oslo"}))
    assert prompts[0].startswith('<|im_start|>tools [{"type": "function"')
    assert f"{own}<|im_end|><|im_start|>tool: Rain<|im_end|>" in prompts[0]


def test_with_a_json_schema_the_answer_is_a_call_or_that_json(stage):
    name, omni, tokenizer = stage
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    request = asking(tools=[WEATHER], json_schema=schema)
    with saying(tokenizer, '{"name": "weather"}'):
        deltas, output = streamed(omni, request)
    assert (output.json, output.tool_calls) == ({"name": "weather"}, []) and len(deltas) > 2
    call = rendered(name, tokenizer, ("weather", {"city": "Oslo"}))
    if name == "bare":  # Its own calls could not be told from such an answer.
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    with saying(tokenizer, call):
        deltas, output = streamed(omni, request)
    assert (deltas, output.json, output.tool_calls[0].arguments) == ([], None, {"city": "Oslo"})
