"""OpenAI's Agents SDK and client against `omnistage serve voice_chat`, with its real models."""

import asyncio
import re

import numpy as np
import openai
import pytest
from openai.types import audio as types

from omnistage import Audio
from omnistage.stage_configs.voice_chat import Voice
from tests.support.audio import SENTENCES, spoken_german, spoken_sentences
from tests.support.openai_types import strictly
from tests.support.server import events, serving_voice_chat

pytestmark = pytest.mark.system
MODEL = "voice_chat"


@pytest.fixture(scope="module")
def server():
    with serving_voice_chat() as running:
        yield running


@pytest.fixture(scope="module")
def long_clip():
    first, second = spoken_sentences()
    return Audio.join([first, Audio(np.zeros(33 * first.sample_rate), first.sample_rate), second])


def post(server, route, clip, **fields):
    files = {"file": ("a.wav", clip.wav())}
    return server.http.post(f"/v1/audio/{route}", files=files, data=fields).raise_for_status()


def test_a_steady_voice_reaches_the_client_as_piper_made_it(server):
    body = {"model": MODEL, "voice": "alloy", "input": SENTENCES[0], "response_format": "wav"}
    got = Audio.read(server.openai.audio.speech.create(**body).content)
    wanted = spoken_sentences()[0]
    assert got.sample_rate == wanted.sample_rate
    np.testing.assert_allclose(got.samples, wanted.samples, atol=2e-3)


def test_the_voice_pipeline_hears_answers_and_speaks_for_two_turns(server):
    import agents
    from agents import voice

    agents.set_tracing_disabled(True)
    questions = ["What is the capital of France?", "What is the capital of Italy?"]
    speaker, transcripts = Voice("en_US-john-medium"), []

    class Callbacks(voice.SingleAgentWorkflowCallbacks):
        def on_run(self, workflow, transcription):
            transcripts.append(transcription)

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            model = agents.OpenAIProvider(openai_client=client).get_model(MODEL)
            settings = agents.ModelSettings(max_tokens=12)
            agent = agents.Agent("Guide", model=model, model_settings=settings)
            provider = voice.OpenAIVoiceModelProvider(openai_client=client)
            pipeline = voice.VoicePipeline(
                workflow=voice.SingleAgentVoiceWorkflow(agent, Callbacks()),
                stt_model=MODEL,
                tts_model=MODEL,
                config=voice.VoicePipelineConfig(model_provider=provider, tracing_disabled=True),
            )
            return [await turn(pipeline, question) for question in questions]

    async def turn(pipeline, question):
        result = await pipeline.run(voice.AudioInput(speaker(question, steady=True).mono(24_000)))
        parts = [e.data async for e in result.stream() if e.type == "voice_stream_event_audio"]
        return Audio(np.concatenate(parts).reshape(-1) / 32768, 24_000)

    answers = [post(server, "transcriptions", clip).json() for clip in asyncio.run(converse())]
    assert "capital of france" in transcripts[0].lower() and "italy" in transcripts[1].lower()
    assert "paris" in answers[0]["text"].lower() and "rome" in answers[1]["text"].lower()


def test_transcriptions_have_openais_types(server, long_clip):
    text = " ".join(SENTENCES)
    plain = post(server, "transcriptions", long_clip, **{"languages[]": "en"}).json()
    assert strictly(types.Transcription, plain).text == text
    both = {"timestamp_granularities[]": ["word", "segment"], "response_format": "verbose_json"}
    answer = post(server, "transcriptions", long_clip, **both).json()
    told = strictly(types.TranscriptionVerbose, answer)
    assert [each.text for each in told.segments] == SENTENCES
    assert [each.word for each in told.words] == text.split()
    assert [each.seek for each in told.segments] == [0, 3000] and told.segments[1].start > 33
    assert told.words[5].word == "Please" and told.words[5].start > 33
    stream = events(post(server, "transcriptions", long_clip, stream=True))
    *deltas, done = (strictly(types.TranscriptionStreamEvent, each) for each in stream)
    assert "".join(each.delta for each in deltas) == done.text == text


def test_subtitles_of_a_long_clip_are_shown_while_it_speaks(server, long_clip):
    srt = post(server, "transcriptions", long_clip, response_format="srt").text
    cues = re.findall(r"\d\n00:00:(\d\d),\d{3} --> 00:00:(\d\d),\d{3}\n(.+)\n\n", srt)
    assert [text for *_, text in cues] == SENTENCES
    assert [int(time) for cue in cues for time in cue[:2]] == pytest.approx([0, 1, 34, 37], abs=1)


def test_speech_in_another_language_is_translated_as_stock_does(server):
    from transformers import pipeline

    clip = spoken_german()
    stock = pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    wanted = stock(clip.mono(16_000), task="translate", num_beams=1)["text"].strip()
    assert wanted != stock(clip.mono(16_000), num_beams=1)["text"].strip()
    assert strictly(types.Translation, post(server, "translations", clip).json()).text == wanted
    answer = post(server, "translations", clip, response_format="verbose_json").json()
    told = strictly(types.TranslationVerbose, answer)
    assert told.language == "english" and told.segments
