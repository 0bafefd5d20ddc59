"""Tool calls of a model whose template ignores tools, and of one with a response template."""

import re

import pytest

from omnistage import InvalidRequest, Request, StageError, SyncOrchestrator
from tests.support import function as stage
from tests.support.text import answers, crash_at, serve, streamed
from tests.support.tools import CALL, WEATHER, function, save_caller, saying

CLOCK = function("clock")
UNIQUE = function("pick", ["ids"], ids={"type": "array", "uniqueItems": True, "maxItems": 0})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def omni(saved):
    with serve(saved[0], device="cpu", inline=True) as omni:
        yield omni


@pytest.fixture
def say(omni, saved):
    """Have the model try to write a text. Return the output and the prompt."""

    def run(text, inputs="Hello.", **params):
        with saying(saved[1], text) as prompts:
            request = Request(inputs, 1, {"w": {"tools": [WEATHER], "max_tokens": 200} | params})
            deltas, output = streamed(omni, request)
        assert "".join(deltas) == output.text
        return output, prompts[0]

    return run


def names(output):
    return [call.name for call in output.tool_calls]


def test_a_template_that_ignores_tools_gets_them_in_its_system_message(say):
    first, prompt = say(CALL, history=[{"role": "system", "content": "Be brief."}])
    assert re.match(r'(?s)<\|im_start\|>system\nBe brief\..*"name": "weather".*<tool_call>', prompt)
    [call] = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    messages = [{"role": "user", "content": "Hello."}, first.message, result, result]
    _, prompt = say("Rain.", {"messages": messages})
    told = 'You called weather with {"city": "Oslo"}, and it returned: Rain'
    assert f"user\nHello.\n\n{told}\n\n{told}<|im_end|>\n<|im_start|>assistant" in prompt
    _, prompt = say("Rain.", history=messages[:2])
    assert f"assistant\n{CALL}<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("script", "params", "text", "count"),
    [
        ("a <tool b <tool_cal", {}, "a <tool b <tool_cal", 0),
        ("Two lines\n\n", {}, "Two lines\n\n", 0),
        ("One" + " \n" * 90, {"stop": "\n"}, "One ", 0),
        (f"Sure.\n\n{CALL}", {}, "Sure.", 1),
        (f"{CALL}\n{CALL}", {}, "", 2),
        (f"{CALL}\n{CALL}", {"parallel_tool_calls": False}, "", 1),
        (f"{CALL}\nIt is sunny.{CALL}", {}, "", 1),
        (CALL + "\n" * 300, {}, "", 1),
        (f"One. Two.{CALL}", {"stop": "Two"}, "One. ", 0),
        (CALL, {"stop": "Oslo"}, "", 1),
        (CALL, {"tool_choice": "none"}, CALL, 0),
        (f"<think>Use {CALL}?</think>\n\nNo.", {}, "No.", 0),
        (f"<think>Yes.</think>\n\n{CALL}", {}, "", 1),
        (f"<think>Yes.</think>{CALL}", {"tool_choice": "required"}, "", 1),
    ],
)
def test_the_text_ends_where_a_call_starts(say, script, params, text, count):
    output, _ = say(script, **params)
    assert (output.text, names(output)) == (text, ["weather"] * count)
    assert output.finish_reason == ("tool_calls" if count else "stop")
    assert all(call.arguments == {"city": "Oslo"} for call in output.tool_calls)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "clock"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}},
    ],
)
def test_a_chosen_tool_is_called_though_the_model_prefers_text(say, choice):
    output, prompt = say("No, thanks.", tools=[WEATHER, CLOCK], tool_choice=choice)
    assert names(output) == ["clock"] and '"weather"' in prompt


def test_a_call_that_is_cut_is_an_error_or_a_warning(omni, saved):
    settings = {"tools": [WEATHER], "max_tokens": len(saved[1](CALL).input_ids) + 12}
    with saying(saved[1], f"{CALL}\n{CALL}"):
        [error] = answers(omni, Request("Hello.", params={"w": settings}))
        result = omni.generate("Hello.", params={"w": settings | {"allow_partial": True}})
    assert isinstance(error, StageError) and "ran out within a call" in str(error)
    assert (result["w"].finish_reason, names(result["w"])) == ("length", ["weather"])
    assert "ran out within a call" in result.warnings[0]


def test_calls_and_their_ids_are_the_same_after_a_crash(omni, say, monkeypatch):
    calm, _ = say(f"I will look.{CALL}\n{CALL}")
    crash_at(monkeypatch, step=25)
    again, _ = say(f"I will look.{CALL}\n{CALL}")
    assert omni.health()["w"][0].restarts == 1
    assert (again.text, again.tool_calls) == (calm.text, calm.tool_calls)


def test_what_cannot_be_enforced_is_a_warning_unless_the_tool_is_strict(omni):
    settings = {"tools": [UNIQUE], "tool_choice": "required"}
    result = omni.generate("Hi", params={"w": settings | {"parallel_tool_calls": False}})
    assert (
        result["w"].tool_calls[0].arguments == {"ids": []} and "uniqueItems" in result.warnings[0]
    )
    strict = UNIQUE | {"function": UNIQUE["function"] | {"strict": True}}
    with pytest.raises(InvalidRequest, match=r"tools: .*uniqueItems"):
        omni.generate("Hi", params={"w": {"tools": [strict]}})


def test_a_model_cannot_start_to_think_within_a_call(say, saved):
    output, _ = say("<tool_call><think>", tools=[CLOCK], parallel_tool_calls=False)
    assert (
        names(output) == ["clock"]
        and saved[1].convert_tokens_to_ids("<think>") not in output.token_ids
    )


def test_a_later_stage_reads_the_calls(saved):
    writer = {"type": "text", "model": saved[0], "inline": True, "defaults": {"tools": [WEATHER]}}
    stages = {
        name: stage("echo", inputs={"prompt": f"w.tool_calls{path}"}, inline=True)
        for name, path in {"all": "", "city": ".0.arguments.city"}.items()
    }
    with SyncOrchestrator({"stages": {"w": writer} | stages}) as omni, saying(saved[1], CALL):
        result = omni.generate("Hi")
    assert result["city"].value == result["all"].value[0]["arguments"]["city"] == "Oslo"


def test_the_most_tools_that_a_request_may_have_can_be_called(omni, saved):
    schema = {f"key{at}": {"type": kind} for at, kind in enumerate(["string", "number"] * 3)}
    tools = [function(f"tool{at}", **schema) for at in range(1024)]
    call = '<tool_call>\n{"name": "tool1023", "arguments": {"key1": 2}}\n</tool_call>'
    with saying(saved[1], call):  # Token ids are a prompt without the long list.
        [output] = answers(omni, Request({"prompt": [7], "tools": tools}))
    assert [(c.name, c.arguments) for c in output.tool_calls] == [("tool1023", {"key1": 2})]


def test_choices_leave_no_room_for_a_call_and_say_so(omni):
    result = omni.generate("Hi", params={"w": {"tools": [WEATHER], "choices": ["yes"]}})
    assert result["w"].text == "yes" and "tools: none can be called" in result.warnings[0]


@pytest.mark.parametrize(
    ("params", "told"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tools": [{"type": "function", "name": "flat"}]}, r"tools\[0\]: expected"),
        ({"tools": [function('a"b')]}, "expected a `name`"),
        ({"tools": [WEATHER, WEATHER]}, "2 of them have the name 'weather'"),
        ({"tools": [function("f", ["x"], x={"type": "thing"})]}, "tools: .*thing"),
        ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice: expected auto"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "unknown tool 'weather'"),
        ({"tool_choice": "required"}, "there are no `tools`"),
        ({"tools": [CLOCK], "tool_choice": "required", "regex": "a"}, "cannot go with"),
        (
            {"history": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "a call of 'f' are no JSON object",
        ),
    ],
)
def test_bad_tools_are_refused_with_their_cause(omni, params, told):
    with pytest.raises(InvalidRequest, match=told):
        omni.generate("Hi", params={"w": params})


@pytest.mark.parametrize("text", ["\nLet me see.\n", ""])
def test_a_response_template_gives_what_transformers_parses(tmp_path, text):
    call = {"open": "<use>", "close": "</use>", "content": "json", "repeats": True}
    fields = {
        "thinking": {"open": "<|thought|>", "close_pattern": r"<\|/thought\|>\s*"},
        "tool_calls": call,
        "content": {"close": "<|im_end|>"},
    }
    template = {"start_anchor": "<|im_start|>assistant: ", "fields": fields}
    model, tokenizer = save_caller(tmp_path, "tagged", template)
    use = '<use>\n{"tool": "weather", "with": {"city": "Oslo", "days": 2}}\n</use>'
    script = f"<|thought|>Maybe <use>?<|/thought|>{text}{use}"
    with serve(model, device="cpu", inline=True) as omni, saying(tokenizer, script) as prompts:
        output = omni.generate("Hi", params={"w": {"tools": [WEATHER]}})["w"]
    stock = tokenizer.parse_response(script, prefix=prompts[0])
    assert (output.reasoning, output.text) == (stock["thinking"], stock.get("content", ""))
    assert [{"tool": c.name, "with": c.arguments} for c in output.tool_calls] == stock["tool_calls"]
    assert output.reasoning and output.text == text.strip() and output.tool_calls
