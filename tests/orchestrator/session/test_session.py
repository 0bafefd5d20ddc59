"""A session keeps a history, and runs each turn as an ordinary request."""

import asyncio

import pytest
from PIL import Image

from omnistage import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    Overloaded,
    Result,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.sharing import orchestrators_for
from tests.support import one, soon
from tests.support.live import silence
from tests.support.text import SMALL_VOCAB, Stock, save_tiny
from tests.support.tools import function, save_caller, saying
from tests.support.voice_steps import STORY, agent, noted, said

pytestmark = pytest.mark.anyio
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("qwen"), vocab_size=SMALL_VOCAB)


def writer(model, **options):
    defaults = {"max_tokens": 6, "temperature": 0}
    stage = {"type": "text", "model": model, "inline": True, "defaults": defaults}
    return {"stages": {"w": stage | options}}


def test_each_turn_equals_stock_on_the_whole_conversation_and_reuses_its_prefix(tiny):
    stock = Stock(tiny)
    with SyncOrchestrator(writer(tiny)) as omni, omni.session([SYSTEM]) as chat:
        for prompt in ("My dog is called Biscuit.", "What is my dog called?"):
            asked = [*chat.history, {"role": "user", "content": prompt}]
            ids = stock.tokenizer.apply_chat_template(
                asked, add_generation_prompt=True, return_tensors="pt"
            )
            expected = stock.model.generate(**ids, max_new_tokens=6, do_sample=False)
            output = chat.generate(prompt)["w"]
            assert output.token_ids == expected[0, ids.input_ids.shape[1] :].tolist()
            assert chat.history == [*asked, {"role": "assistant", "content": output.text}]
        assert output.usage.cached_tokens > 20
        chat.history[0]["content"] = "A copy."
        with omni.session(chat.history) as again:
            assert again.generate("And?")["w"].text == chat.generate("And?")["w"].text
    assert chat.history[0] == SYSTEM and len(chat.history) == 7


def test_the_oldest_turns_go_when_the_context_is_full_and_the_system_message_stays(tiny):
    config = writer(tiny, max_model_len=200)
    with SyncOrchestrator(config) as omni, omni.session([SYSTEM]) as chat:
        results = [chat.generate(f"Turn {number}.") for number in range(16)]
        assert all(len(result["w"].token_ids) == 6 for result in results)
        warned = [bool(result.warnings) for result in results]
        assert 1 < sum(warned) < 8, "more is dropped than must be, so that later turns find KV"
        assert "outgrew the model's context" in results[warned.index(True)].warnings[0]
        system, *turns = chat.history
        assert system == SYSTEM and 2 < len(turns) < 20
        assert said(turns[::2]) == [f"Turn {n}." for n in range(16 - len(turns) // 2, 16)]
        alone = omni.generate({"messages": chat.history[:-1]})["w"]
        assert alone.usage.prompt_tokens == results[-1]["w"].usage.prompt_tokens
        with pytest.raises(InvalidRequest, match="max_model_len is 200"):
            chat.generate("word " * 500)
        assert chat.history == [system, *turns]


def test_a_tool_call_and_its_result_join_the_history(tmp_path):
    (model, tokenizer), tools = save_caller(tmp_path), {"w": {"tools": [function("now")]}}
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    config = writer(model, defaults={"max_tokens": 80})
    with SyncOrchestrator(config) as omni, omni.session(params=tools) as chat:
        required = {"w": {"tool_choice": "required", "parallel_tool_calls": False}}
        with saying(tokenizer, call):
            (made,) = chat.generate("What time is it?", params=required)["w"].tool_calls
        result = {"role": "tool", "tool_call_id": made.id, "content": "Noon."}
        with saying(tokenizer, "It is noon.") as prompts:
            chat.generate({"messages": [result]})
        assert "Noon." in str(prompts)
        assert chat.history[1]["tool_calls"] == [made.as_openai()]
        assert chat.history[2:] == [result, {"role": "assistant", "content": "It is noon."}]


async def test_a_message_is_what_the_writer_read_whether_it_was_spoken_or_typed(log):
    config = agent(log, shout={})
    async with Orchestrator(config) as omni, omni.session() as chat:
        result = await chat.generate({"audio": silence(1)}, outputs=["listener"])
        assert {*result} == {"listener"}
        await chat.generate("typed", outputs=["writer"])  # No edge reads a prompt.
        await chat.generate({"audio": silence(3)}, outputs=["writer"])
    assert said(chat.history) == ["SHORT", STORY, "TYPED", STORY, "LONG", STORY]
    assert noted(log, "writer")[-1]["messages"] == chat.history[:-1]
    assert [each["seconds"] for each in noted(log, "listener")] == [1, 3]


def typed(log=None, top=None, **options):
    config = agent(log, top=top, writer={"inputs": None} | options)
    del config["stages"]["listener"], config["stages"]["voice"]
    del config["serve"]["routes"]["transcriptions"]
    return config


async def test_a_writer_that_reads_only_messages_gets_them_all(log):
    config = typed(log, inputs={"messages": "request.messages"})
    async with Orchestrator(config) as omni, omni.session() as chat:
        await chat.generate("a")
        await chat.generate({"prompt": "b", "image": Image.new("RGB", (1, 1))})
    assert [part["type"] for part in chat.history[2]["content"]] == ["image", "text"]
    assert len(noted(log, "writer")[-1]["messages"]) == 3


async def test_turns_run_in_order_and_one_that_fails_leaves_no_trace(log, tmp_path):
    never = {"writer": {"gate": str(tmp_path / "never")}}
    async with Orchestrator(typed(log)) as omni, omni.session() as chat:
        turns = [chat.generate(prompt) for prompt in ("a", "refuse", "b", "c")]
        outcomes = await asyncio.gather(*turns, return_exceptions=True)
        assert [type(each) for each in outcomes] == [Result, InvalidRequest, Result, Result]
        async with chat.stream("left early", params=never) as events:
            assert isinstance(await anext(events), TextDelta)
            with pytest.raises(DeadlineExceeded, match="earlier turns"):
                await chat.generate("too late", timeout=0.01)
        with pytest.raises(DeadlineExceeded):
            await chat.generate("too slow", params=never, timeout=0.05)
        async with chat.stream("d") as events:
            assert isinstance([event async for event in events][-1], Result)
            await chat.generate("e")
    assert said(chat.history)[::2] == [*"abcde"]
    assert said(noted(log, "writer")[3]["messages"]) == ["a", STORY, "b", STORY, "c"]


async def test_sessions_are_spread_over_the_replicas_and_each_stays_on_its_own(tiny):
    config = writer(tiny, replicas=2, inline=False)
    # The stage's pool has the name that another pipeline gave it.
    _, omni = orchestrators_for([{"stages": {"other": config["stages"]["w"]}}, config])
    async with omni:
        chats = [omni.session([{"role": "system", "content": name * 40}]) for name in "aab"]
        first = [(await chat.generate("Hi."))["w"].usage for chat in chats]
        assert first[1].cached_tokens == 0, "the same prompt was read by the other replica"
        for order in (slice(None, None, -1), slice(None)):
            results = await asyncio.gather(*(chat.generate("More.") for chat in chats[order]))
            for result, before in zip(results, first[order], strict=True):
                assert result["w"].usage.cached_tokens >= before.prompt_tokens


async def test_sessions_are_bounded_in_number_size_and_idle_time(tmp_path):
    limits = {"max_sessions": 1, "max_history": "16KiB", "max_idle_seconds": 0.5}
    async with Orchestrator(typed(top={"sessions": limits})) as omni:
        chat = omni.session([SYSTEM])
        with pytest.raises(Overloaded, match="max_sessions"):
            omni.session()
        results = [await chat.generate(letter * 5000) for letter in "abcd"]
        assert "outgrew sessions.max_history" in results[-1].warnings[0] and not results[0].warnings
        assert [text[0] for text in said(chat.history)] == [*"BcTdT"]
        with pytest.raises(InvalidRequest, match=r"exceed sessions\.max_history"):
            await chat.generate("e" * 20_000)

        gate = tmp_path / "gate"
        asyncio.get_running_loop().call_later(1, gate.touch)
        await chat.generate("A long turn is not idle.", params={"writer": {"gate": str(gate)}})
        await soon(lambda: not omni._sessions.open)
        with pytest.raises(DeadlineExceeded, match="max_idle_seconds"):
            await chat.generate("Still there?")
        await omni.session(chat.history).generate("Nothing was lost.")


async def test_closing_ends_the_running_turn_and_those_that_wait(tmp_path):
    never = {"writer": {"gate": str(tmp_path / "never")}}
    async with Orchestrator(typed()) as omni:
        for close in (lambda chat: chat.close(), lambda chat: omni.kill()):
            chat = omni.session(params=never)
            turns = asyncio.gather(chat.generate("a"), chat.generate("b"), return_exceptions=True)
            await soon(lambda: omni.health()["writer"][0].in_flight)
            close(chat)
            assert [type(each) for each in await turns] == [Aborted, Aborted]
            assert chat.history == []
            await soon(lambda: not omni.health()["writer"][0].in_flight)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"history": "Hello."}, "history: expected a list of messages"),
        ({"history": [{"role": "robot", "content": ""}]}, r"history\[0\].role"),
        ({"history": [SYSTEM, {"role": "user"}]}, r"history\[1\].content"),
        ({"history": [{"role": "user", "content": [{"type": "text"}]}]}, r"history\[0\].content"),
        ({"params": {"writer": {"sais": "x"}}}, "did you mean 'says'"),
        ({"params": {"writr": {}}}, "did you mean 'writer'"),
    ],
)
async def test_a_bad_history_or_parameter_is_refused_when_the_session_opens(options, problem):
    async with Orchestrator(typed()) as omni:
        with pytest.raises(InvalidRequest, match=problem):
            omni.session(**options)
        assert not omni._sessions.open


async def test_a_pipeline_that_cannot_converse_says_why():
    config = one("echo", inline=True)
    async with Orchestrator(config) as omni:
        with pytest.raises(InvalidRequest, match="needs a language model or a transcriber"):
            omni.session()
    async with Orchestrator(typed()) as omni, omni.session() as chat:
        with pytest.raises(InvalidRequest, match="history: the session keeps it"):
            await chat.generate({"prompt": "a", "history": []})
