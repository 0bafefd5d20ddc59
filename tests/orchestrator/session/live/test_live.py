"""Live audio, with silero's model on real speech, and stages that have no model."""

import asyncio
import os
import signal

import numpy as np
import pytest

from omnistage import (
    Aborted,
    AnswerAudio,
    AnswerDone,
    AnswerStarted,
    AnswerText,
    Audio,
    InvalidRequest,
    Orchestrator,
    SpeechStarted,
    SpeechStopped,
    SyncOrchestrator,
    Transcript,
    TurnDetection,
)
from tests.support import loads, pids, soon
from tests.support.audio import room
from tests.support.live import of, rest, silence, speech, until
from tests.support.text import SMALL_VOCAB, save_tiny
from tests.support.voice_steps import CLAUSES, STORY, agent, noted, read_back, said

pytestmark = pytest.mark.anyio
EARLY = {"speculative": True}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def spoken(events):
    return [read_back(event.audio) for event in of(events, AnswerAudio)]


@pytest.mark.parametrize(("rate", "size"), [(24_000, 480), (48_000, 128), (8_000, 10**6)])
async def test_plain_edges_become_a_voice_agent_that_speaks_clause_by_clause(log, rate, size):
    async with Orchestrator(agent(log)) as omni, omni.session() as chat, chat.listen() as live:
        for which in ("short", "long"):
            samples = speech(which, 1, rate).samples
            for start in range(0, len(samples), size):
                live.send(Audio(samples[start : start + size], rate))
            events = await until(live)
            kinds = [type(each) for each in events if type(each) not in (AnswerText, AnswerAudio)]
            assert kinds == [SpeechStarted, SpeechStopped, Transcript, AnswerStarted, AnswerDone]
            assert events[2].text == which and spoken(events) == CLAUSES
            assert "".join(each.text for each in of(events, AnswerText)) == events[-1].text == STORY
            assert events[1].at - events[0].at == pytest.approx(len(samples) / rate - 0.4, abs=0.4)
        assert await rest(live) == []
        with pytest.raises(InvalidRequest, match="stopped listening"):
            live.send(silence(1))
    assert said(chat.history) == ["short", STORY, "long", STORY]
    assert noted(log, "writer")[-1]["messages"] == chat.history[:-1]


async def test_a_pause_starts_the_work_and_the_turns_end_does_not_repeat_it(log):
    config = agent(log, writer=EARLY)
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        await live.send(speech("short", 0.2))
        await soon(lambda: len(noted(log, "voice")) >= 1)
        assert chat.history == []
        live.send(silence(1))
        events = await until(live)
    assert [type(each) for each in events[:3]] == [SpeechStarted, SpeechStopped, Transcript]
    assert spoken(events) == CLAUSES and said(chat.history) == ["short", STORY]
    assert [len(noted(log, stage)) for stage in ("listener", "writer", "voice")] == [1, 1, 3]


async def test_speech_after_a_pause_aborts_the_draft_and_is_part_of_the_same_turn(log, gate):
    config = agent(log, writer=EARLY | {"defaults": {"gate": str(gate)}})
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        await live.send(speech("short", 0.1))
        await soon(lambda: noted(log, "writer"))
        await live.send(Audio(speech("long").samples[:24_000], 24_000))
        await soon(lambda: loads(omni, "writer") == [0])
        gate.touch()
        events = await rest(live)
    assert len(of(events, AnswerStarted)) == 1 and said(chat.history) == ["long", STORY]


@pytest.mark.parametrize("options", [{"shout": {}}, {"voice": {"retries": 0}}])
async def test_a_stage_that_may_have_side_effects_waits_for_the_turns_end(log, options):
    (held,) = options
    async with Orchestrator(agent(log, writer=EARLY, **options)) as omni:
        async with omni.session() as chat, chat.listen() as live:
            await live.send(speech("short", 0.2))
            drafts = omni._pipeline.admission.requests.values()
            await soon(lambda: any(each.request.turn.known for each in drafts))
            await soon(lambda: not any(loads(omni, stage)[0] for stage in omni.config.stages))
            assert noted(log, held) == []
            live.send(silence(1))
            assert spoken(await until(live)) == CLAUSES
        assert len(noted(log, "writer")) == 1


@pytest.mark.parametrize(("played", "kept"), [(0, 0), (0.1, 1), (1.7, 1), (1.8, 2), (99, 3)])
@pytest.mark.parametrize("when", ["before", "after"])
async def test_the_history_keeps_the_clauses_that_had_begun(log, played, kept, when):
    config = agent(log, writer=EARLY)
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        live.send(speech("short", 1))
        await until(live)
        live.played(played if when == "before" else 1)
        live.send(speech("long", 0.2))
        await until(live, SpeechStarted)
        await soon(lambda: len(noted(log, "writer")) == 2)
        if when == "after":  # The draft has read another history, and must not be used.
            live.played(played)
        await rest(live)
    heard = [" ".join(CLAUSES[:kept])] * bool(kept)
    assert said(chat.history) == ["short", *heard, "long", STORY]
    assert noted(log, "writer")[-1]["messages"] == chat.history[:-1]


async def test_speaking_over_an_answer_aborts_its_request_at_once(gate):
    config = agent(writer={"defaults": {"gate": str(gate)}})
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        live.send(speech("short", 1))
        await until(live, AnswerAudio)
        await live.send(Audio(speech("long").samples[:12_000], 24_000))
        assert not omni._pipeline.admission.requests
        *_, started, done = await until(live)
        assert isinstance(started, SpeechStarted) and done.status == "interrupted"
        assert said(chat.history) == ["short", CLAUSES[0]]  # No more can have been heard.


async def test_without_interruption_the_next_answer_follows_the_first(gate):
    config, patient = agent(voice={"defaults": {"gate": str(gate)}}), TurnDetection(interrupt=False)
    async with Orchestrator(config) as omni, omni.session() as chat:
        async with chat.listen(turn_detection=patient) as live:
            live.send(speech("short", 1))
            await until(live, AnswerAudio)
            live.played(0.1)
            live.send(speech("long", 1))
            await until(live, Transcript)
            gate.touch()
            assert [each.status for each in of(await rest(live), AnswerDone)] == ["completed"] * 2
        assert said(chat.history) == ["short", STORY, "long", STORY]


async def test_silence_noise_and_coughs_start_no_answer(log):
    async with Orchestrator(agent(log)) as omni, omni.session() as chat:
        async with chat.listen() as live:
            for clip in (silence(20), Audio(room(3, 0.05), 16_000)):
                live.send(clip)
            assert await rest(live) == []
        for says in ("", " (coughs) ", "[BLANK_AUDIO] *sigh* ..."):
            async with chat.listen(params={"listener": {"says": says}}) as live:
                live.send(speech("short", 1))
                *_, last = await rest(live)
            assert isinstance(last, Transcript) and last.text == ""
        assert chat.history == noted(log, "writer") == []


async def test_a_cough_that_cancels_an_unheard_answer_brings_it_back(gate):
    params = {"listener": {"says": "(cough)"}, "writer": {"gate": str(gate), "says": "a b c d e f"}}
    async with Orchestrator(agent()) as omni, omni.session() as chat:
        async with chat.listen(params=params) as live:
            live.add("A typed question.")
            live.answer()
            await until(live, AnswerText)
            await live.send(speech("short", 1))
            gate.touch()
            endings = [each.status for each in of(await rest(live), AnswerDone)]
        assert endings == ["interrupted", "completed"]
        assert said(chat.history) == ["A typed question.", "a b c d e f"]


async def test_push_to_talk_keeps_pauses_and_refuses_an_endless_turn(log):
    config = agent(log, top={"sessions": {"max_speech_seconds": 6}})
    async with Orchestrator(config) as omni, omni.session() as chat:
        async with chat.listen(turn_detection=None, speak=False) as live:
            live.send(clip := speech("short", 3))
            with pytest.raises(InvalidRequest, match="max_speech_seconds"):
                live.send(silence(3))
            await live.commit()
            events = await until(live)
        assert not of(events, AnswerAudio) and said(chat.history) == ["long", STORY]
        assert noted(log, "listener")[0]["seconds"] == pytest.approx(clip.seconds, abs=0.01)
        async with chat.listen(turn_detection=TurnDetection(answer=False)) as live:
            live.send(Audio(np.tile(speech("long").samples, 4), 24_000))
            assert len(of(await rest(live), Transcript)) == 2
        assert max(each["seconds"] for each in noted(log, "listener")) < 6.1


async def test_a_failure_ends_one_turn_and_the_conversation_goes_on():
    async with Orchestrator(agent()) as omni, omni.session() as chat:
        async with chat.listen(params={"listener": {"says": "raise"}}) as live:
            live.send(speech("short", 1))
            assert "on purpose" in str((await until(live, Transcript))[-1].error)
            for bad, problem in [(b"\0\0", "expected Audio"), (Audio([np.nan], 8000), "NaN")]:
                with pytest.raises(InvalidRequest, match=problem):
                    live.send(bad)
            with pytest.raises(InvalidRequest, match="the session is listening"):
                await chat.generate("typed")
            for text, status in [("refuse", "failed"), ("again", "completed")]:
                live.add(text)
                live.answer()
                assert (await until(live))[-1].status == status
        await chat.generate("typed", outputs=["writer"])
        assert said(chat.history) == ["refuse", "again", STORY, "typed", STORY]


async def test_closing_the_orchestrator_ends_the_events():
    async with Orchestrator(agent()) as omni, omni.session() as chat, chat.listen() as live:
        waiting = asyncio.ensure_future(anext(live))
        await omni.close()
        with pytest.raises(Aborted, match="orchestrator was closed"):
            await waiting
        with pytest.raises(Aborted):
            live.send(silence(1))


@pytest.mark.parametrize("stage", ["listener", "writer", "voice"])
async def test_a_killed_stage_delays_the_answer_and_neither_repeats_nor_drops_a_word(
    log, gate, stage
):
    config = agent(log, inline=False, **{stage: {"defaults": {"gate": str(gate)}}})
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        live.send(speech("short", 1))
        events = await until(live, SpeechStopped if stage == "listener" else AnswerAudio)
        await soon(lambda: len(noted(log, stage)) > (stage == "voice"))
        os.kill(*pids(omni, stage), signal.SIGKILL)
        gate.touch()
        events += await until(live)
        assert omni.health()[stage][0].restarts == 1
    assert "".join(each.text for each in of(events, AnswerText)) == STORY
    assert spoken(events) == CLAUSES and said(chat.history) == ["short", STORY]


async def test_a_voice_that_no_edge_connects_speaks_the_answer():
    config = agent(voice={"inputs": {"text": "request.text"}})
    async with Orchestrator(config) as omni, omni.session() as chat, chat.listen() as live:
        live.send(speech("short"))  # `finish` ends this turn.
        assert spoken(await rest(live)) == CLAUSES


async def test_of_an_answer_that_is_one_clip_the_heard_clauses_are_estimated():
    edge = {"from": "writer.value", "transform": "tests.support.voice_steps:joined"}
    async with Orchestrator(agent(voice={"inputs": {"text": edge}})) as omni:
        async with omni.session() as chat, chat.listen() as live:
            live.send(speech("short", 1))
            assert spoken(await until(live)) == [STORY]
            live.interrupt()
            live.played(3)
        assert said(chat.history) == ["short", " ".join(CLAUSES[:2])]


async def test_the_history_is_read_while_the_user_speaks(tmp_path):
    model = save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB)
    config, defaults = agent(shout={}), {"max_tokens": 2, "temperature": 0}
    edges = {"prompt": "listener.value", "loud": "shout.value"}
    stage = {"type": "text", "model": model, "template": "{prompt} {loud}", "inputs": edges}
    config["stages"]["writer"] = stage | {"inline": True, "defaults": defaults}
    del config["stages"]["voice"]
    system = {"role": "system", "content": "Be brief. " * 30}
    async with Orchestrator(config) as omni, omni.session([system]) as chat, chat.listen() as live:
        await live.send(Audio(speech("long").samples[:12_000], 24_000))
        await soon(lambda: not omni._pipeline.admission.requests)
        (done,) = of(await rest(live), AnswerDone)
    assert done.usage.prompt_tokens > done.usage.cached_tokens > 90


def test_the_blocking_api_listens_too():
    with SyncOrchestrator(agent()) as omni, omni.session() as chat:
        with chat.listen() as live:
            live.send(speech("short", 1))
            live.finish()
            assert spoken(list(live)) == CLAUSES
        with chat.stream("typed", outputs=["writer"]) as events:
            list(events)
    assert said(chat.history) == ["short", STORY, "typed", STORY]
