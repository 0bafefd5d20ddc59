"""Three Realtime clients, unmodified, against `omnistage serve voice_chat` with its real models."""

import asyncio
import base64
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types.realtime import RealtimeServerEvent

from omnistage import Audio
from omnistage.stage_configs.voice_chat import Voice
from tests.support import ROOT
from tests.support.openai_types import strictly
from tests.support.realtime import b64, route
from tests.support.server import serving_voice_chat

pytestmark = [pytest.mark.system, pytest.mark.anyio]
MODEL = "voice_chat"
RATE = 24_000
BYTES_PER_SECOND = 2 * RATE
PIECE_S = 0.02
# The user interrupts once this much has played, and this much more is waiting to be played.
PLAYED_S, UNPLAYED_S = 2, 5
DEADLINE_S = 150
PIPECAT_PYTHON = Path(sys.prefix, "pipecat/bin/python")


@pytest.fixture(scope="module")
def server():
    with serving_voice_chat() as running:
        yield running


@pytest.fixture(scope="module")
def spoken():
    """Speaks a text, as 16-bit PCM."""
    voice = Voice("en_US-john-medium")
    return lambda text: np.int16(voice(text, steady=True).mono(RATE) * 32767).tobytes()


@pytest.fixture(scope="module")
def questions(spoken):
    """A question whose answer is long, and the question that interrupts that answer."""
    return spoken("Why is the sky blue?"), spoken("What is the capital of France?")


@pytest.fixture
def agents():
    import agents.realtime
    import agents.voice

    agents.set_tracing_disabled(True)
    return agents


def client_of(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@asynccontextmanager
async def microphone(send):
    """Stream audio to `send` in real time: what is added to the yielded buffer, or else silence."""
    unsent, size = bytearray(), round(PIECE_S * BYTES_PER_SECOND)

    async def stream():
        while True:
            piece, unsent[:size] = bytes(unsent[:size]), b""
            await send(piece.ljust(size, b"\0"))
            await asyncio.sleep(PIECE_S)

    async with asyncio.timeout(DEADLINE_S), asyncio.TaskGroup() as tasks:
        streaming = tasks.create_task(stream())
        yield unsent
        streaming.cancel()


def transcript(server, pcm):
    """Return the words in an answer's audio, in lower case."""
    clip = Audio(np.frombuffer(pcm, np.int16) / 32768, RATE)
    file = ("answer.wav", clip.wav())
    return server.openai.audio.transcriptions.create(model=MODEL, file=file).text.lower()


def check_conversation(server, *, heard, answers, stored, truncations):
    """`answers` have a `text` and a `pcm`. `stored` is the first one's text in the history."""
    assert len(heard) == len(answers) == 2, (heard, [each["text"] for each in answers])
    first, second = answers
    assert "sky blue" in heard[0].lower() and "capital of france" in heard[1].lower()
    assert "sky" in first["text"] and "sky" in transcript(server, first["pcm"])
    assert "Paris" in second["text"] and "paris" in transcript(server, second["pcm"])
    assert truncations == 1
    assert stored and first["text"].startswith(stored)
    assert len(stored.split()) < len(first["text"].split())


async def test_the_openai_package_holds_a_conversation_with_an_interruption(server, questions):
    events = []

    def seen(kind):
        return [event for event in events if event.type == kind]

    async def receive(kind):
        """Read up to the next event of this kind. Every event must have openai's type."""
        while True:
            event = strictly(RealtimeServerEvent, json.loads(await connection.recv_bytes()))
            assert event.type != "error", event
            events.append(event)
            if event.type == kind:
                return event

    def send(pcm):
        return connection.input_audio_buffer.append(audio=b64(pcm))

    def answer(item):
        def deltas(kind):
            return [
                each.delta for each in seen(f"response.{kind}.delta") if each.item_id == item.id
            ]

        pcm = b"".join(map(base64.b64decode, deltas("output_audio")))
        return {"text": "".join(deltas("output_audio_transcript")), "pcm": pcm}

    async with (
        client_of(server) as client,
        client.realtime.connect(model=MODEL) as connection,
        microphone(send) as speech,
    ):
        speech += questions[0]
        [first] = (await receive("response.done")).response.output
        speech += questions[1]
        await receive("input_audio_buffer.speech_started")
        # This package plays nothing, so its user truncates.
        await connection.conversation.item.truncate(
            item_id=first.id, content_index=0, audio_end_ms=PLAYED_S * 1000
        )
        [second] = (await receive("response.done")).response.output
        await connection.conversation.item.retrieve(item_id=first.id)
        stored = (await receive("conversation.item.retrieved")).item.content[0].transcript

    heard = [
        each.transcript for each in seen("conversation.item.input_audio_transcription.completed")
    ]
    answers = [answer(first), answer(second)]
    truncations = len(seen("conversation.item.truncated"))
    check_conversation(server, heard=heard, answers=answers, stored=stored, truncations=truncations)
    assert [each.content[0].transcript for each in (first, second)] == [a["text"] for a in answers]
    # The history keeps each clause that had begun to play, which is a small part of this answer.
    assert len(stored) < len(answers[0]["text"]) / 2


class AgentEvents:
    """Follows an Agents SDK session, and keeps what the SDK tells its user."""

    def __init__(self, session):
        self._events = aiter(session)
        self.heard, self.answers, self.history = [], {}, {}
        self.turns = self.truncations = 0

    async def until(self, condition):
        while not condition():
            event = await anext(self._events)
            if event.type == "raw_model_event":
                event = event.data
            match event.type:
                case "error" | "exception":  # These include each event that the SDK drops.
                    pytest.fail(repr(event))
                case "input_audio_transcription_completed":
                    self.heard.append(event.transcript)
                case "transcript_delta":
                    self._answer(event)["text"] += event.delta
                case "audio" if hasattr(event, "audio"):
                    self._answer(event)["pcm"] += event.audio.data
                case "history_updated":
                    self.history = {item.item_id: item for item in event.history}
                case "raw_server_event" if event.data["type"] == "conversation.item.truncated":
                    self.truncations += 1
                case "agent_end":
                    self.turns += 1

    def _answer(self, event):
        return self.answers.setdefault(event.item_id, {"text": "", "pcm": b""})

    def seconds(self):
        return sum(len(each["pcm"]) for each in self.answers.values()) / BYTES_PER_SECOND


async def session_of(server, agents, agent, **settings):
    config = {"model_settings": {"model_name": MODEL, **settings}}
    where = {"url": f"{route(server)}?model={MODEL}", "api_key": "none"}
    return await agents.realtime.RealtimeRunner(agent, config=config).run(model_config=where)


async def test_the_agents_sdk_holds_a_conversation_with_an_interruption(server, agents, questions):
    session = await session_of(server, agents, agents.realtime.RealtimeAgent("Guide"))
    clock = asyncio.get_running_loop().time
    async with session, microphone(session.send_audio) as speech:
        run = AgentEvents(session)
        speech += questions[0]
        await run.until(run.seconds)
        # The SDK takes an answer to play from the moment that its first audio arrives.
        began = clock()
        await asyncio.sleep(PLAYED_S)
        await run.until(lambda: run.turns or run.seconds() > clock() - began + UNPLAYED_S)
        speech += questions[1]
        await run.until(lambda: run.turns == 2)

    # After a truncation, the SDK retrieves the item for its history.
    stored = run.history[next(iter(run.answers))].content[0].transcript
    check_conversation(
        server,
        heard=run.heard,
        answers=[*run.answers.values()],
        stored=stored,
        truncations=run.truncations,
    )


async def test_the_agents_sdk_calls_a_tool_and_speaks_its_result(server, agents, spoken):
    cities = []

    @agents.function_tool
    async def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        # A required call holds for every response, and the next one should speak.
        settings = {"tools": [get_temperature], "tool_choice": "none"}
        await session.model.send_event(agents.realtime.RealtimeModelSendSessionUpdate(settings))
        return f"It is 17 degrees in {city}."

    agent = agents.realtime.RealtimeAgent(
        "Forecaster", instructions="You report the weather.", tools=[get_temperature]
    )
    session = await session_of(server, agents, agent, tool_choice="required")
    async with session, microphone(session.send_audio) as speech:
        run = AgentEvents(session)
        speech += spoken("What is the temperature in London?")
        await run.until(lambda: run.turns == 2)

    assert cities == ["London"]
    [answer] = run.answers.values()
    assert "17" in answer["text"] and "degrees" in transcript(server, answer["pcm"])


async def test_the_voice_pipeline_finds_its_turns_in_streamed_audio(server, agents, spoken):
    voice, heard, answers = agents.voice, [], []
    questions = [spoken(f"What is the capital of {each}?") for each in ("France", "Italy")]

    class Callbacks(voice.SingleAgentWorkflowCallbacks):
        def on_run(self, workflow, transcription):
            heard.append(transcription)

    async with client_of(server) as client:
        model = agents.OpenAIProvider(openai_client=client).get_model(MODEL)
        agent = agents.Agent(
            "Guide", model=model, model_settings=agents.ModelSettings(max_tokens=12)
        )
        provider = voice.OpenAIVoiceModelProvider(openai_client=client)
        pipeline = voice.VoicePipeline(
            workflow=voice.SingleAgentVoiceWorkflow(agent, Callbacks()),
            stt_model=MODEL,
            tts_model=MODEL,
            config=voice.VoicePipelineConfig(model_provider=provider, tracing_disabled=True),
        )
        audio = voice.StreamedAudioInput()
        events = (await pipeline.run(audio)).stream()
        async with microphone(lambda pcm: audio.add_audio(np.frombuffer(pcm, np.int16))) as speech:
            for question in questions:
                speech += question
                answers.append(b"")
                while getattr(event := await anext(events), "event", None) != "turn_ended":
                    if event.type == "voice_stream_event_audio":
                        answers[-1] += event.data.tobytes()
        # At the end of its input, the SDK commits the buffer, which holds only silence.
        await audio.add_audio(None)
        async with asyncio.timeout(DEADLINE_S):
            assert [event.event async for event in events] == ["session_ended"]

    assert len(heard) == 2 and "capital of france" in heard[0].lower() and "Italy" in heard[1]
    assert "paris" in transcript(server, answers[0]) and "rome" in transcript(server, answers[1])


def test_pipecat_holds_a_conversation_with_an_interruption(server, questions, tmp_path):
    assert PIPECAT_PYTHON.exists(), "Pipecat is not installed; `make test-system` installs it"
    files = [tmp_path / "first.pcm", tmp_path / "second.pcm"]
    for file, question in zip(files, questions, strict=True):
        file.write_bytes(question)
    script = ROOT / "tests/support/pipecat_client.py"
    # Without -P, the files beside the script would hide packages of the same names.
    command = [PIPECAT_PYTHON, "-P", script, route(server), MODEL, *files]
    printed = subprocess.run(command, stdout=subprocess.PIPE, timeout=DEADLINE_S, check=True).stdout
    report = json.loads(printed)
    assert report.pop("errors") == []
    for answer in report["answers"]:
        answer["pcm"] = base64.b64decode(answer["pcm"])
    greeting = report["answers"].pop(0)
    words = transcript(server, greeting["pcm"])
    assert words and SequenceMatcher(None, words, greeting["text"].lower()).ratio() > 0.8
    check_conversation(server, **report)
