"""Sessions on stock models and shipped configs, with no config of their own."""

import os
import signal

import pytest

from omnistage import AnswerAudio, AnswerText, Audio, Orchestrator, SpeechStopped, Transcript
from tests.stage_configs import tiny_omni
from tests.support import loads, pids, soon
from tests.support.audio import SENTENCES, room
from tests.support.live import cough, of, rest, speech, until
from tests.support.task_models import saved
from tests.support.text import SMOL
from tests.support.voice_steps import said

pytestmark = [pytest.mark.anyio, pytest.mark.system]


async def test_three_stock_models_on_plain_edges_hear_read_and_speak(tmp_path):
    stages = {
        "ears": {"type": "task", "model": "openai/whisper-tiny", "defaults": {"language": "en"}},
        "brain": {"type": "text", "model": SMOL, "inputs": {"prompt": "ears.text"}},
        "mouth": {
            "type": "task",
            "model": saved("speaker", tmp_path),
            "inputs": {"text": "brain.text"},
        },
    }
    params = {"brain": {"max_tokens": 40, "temperature": 0}}
    async with Orchestrator({"stages": stages}) as omni, omni.session(params=params) as chat:
        async with chat.listen() as live:
            for noise in (cough(), Audio(room(3, 0.05), 16_000)):
                live.send(noise)
            live.send(speech("long", 1))
            events = await until(live)
        assert [each.text for each in of(events, Transcript)] == ["", SENTENCES[1]]
        assert len(of(events, AnswerAudio)) > 1
        alone = await omni.generate({"audio": speech("long")}, params=params)
        assert said(chat.history) == [SENTENCES[1], alone["brain"].text]
        typed = await chat.generate("What animal did I ask about?")
        assert typed["brain"].usage.cached_tokens >= alone["brain"].usage.prompt_tokens
        await chat.generate({"audio": speech("short")})
        assert said(chat.history)[2::2] == ["What animal did I ask about?", SENTENCES[0]]


async def test_a_model_that_hears_gets_the_sound_of_every_turn(tmp_path):
    config = tiny_omni.config(tiny_omni.build(tmp_path))
    async with Orchestrator(config) as omni, omni.session(params=tiny_omni.params()) as chat:
        async with chat.listen(seed=7) as live:
            dones = []
            for _ in range(2):
                live.send(speech("short", 1))
                *events, done = await until(live)
                assert done.error is None and of(events, AnswerAudio) and not of(events, Transcript)
                dones.append(done)
        question = chat.history[2]["content"]
        assert [part["type"] for part in question] == ["audio"]
        request = {"history": chat.history[:2], "audio": question[0]["audio"]}
        alone = await omni.generate(request, seed=7, params=tiny_omni.params())
        assert (dones[1].text, dones[1].usage.prompt_tokens) == (
            alone["thinker"].text,
            alone["thinker"].usage.prompt_tokens,
        )


async def test_rag_keeps_the_question_and_the_routes_answer():
    async with Orchestrator("rag") as omni, omni.session() as chat:
        first = await chat.generate("When does the last ferry leave?")
        await chat.generate("And when does the bakery open?")
    assert said(chat.history)[:2] == [
        "When does the last ferry leave?",
        "".join(first["answer"].value),
    ]
    assert "ferry.txt" in chat.history[1]["content"] and len(chat.history) == 4


async def test_killing_each_stage_of_voice_chat_changes_neither_a_word_nor_a_sample():
    params = {"voice": {"steady": True}, "writer": {"max_tokens": 100, "ignore_eos": True}}
    async with Orchestrator("voice_chat") as omni:

        async def answer(victim):
            async with omni.session(params=params) as chat, chat.listen() as live:
                live.send(speech("long", 1))
                events = await until(live, SpeechStopped if victim == "listener" else AnswerAudio)
                if victim:
                    await soon(lambda: loads(omni, victim) != [0])
                    os.kill(*pids(omni, victim), signal.SIGKILL)
                events += await rest(live)
            text = "".join(each.text for each in of(events, AnswerText))
            return text, [each.audio for each in of(events, AnswerAudio)], chat.history

        expected = await answer(None)
        assert len(expected[1]) > 4
        for victim in ("listener", "writer", "voice"):
            assert await answer(victim) == expected
            assert omni.health()[victim][0].restarts == 1
