"""Speech, transcription, and sound in a chat."""

import base64
import io
import re
import wave

import av
import httpx2
import numpy as np
import openai
import pytest
from PIL import Image

from omnistage import Audio, SyncOrchestrator
from tests.stage_configs import tiny_omni
from tests.support import server_steps as steps
from tests.support.server import content, embedded, events, png, refusal, step, url_of, user

SPEECH = "/v1/audio/speech"


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("audio") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    """A pipeline with the shape of voice_chat."""
    sentences = {"from": "writer.value", "stream": "sentence", "each": True}
    stages = {
        "listener": step("hear", when="request.audio", inputs={"audio": "request.audio"}),
        "writer": step("talk", inputs={"prompt": ["listener.value", "request.prompt"]}),
        "voice": step("tone", inputs={"text": sentences}, defaults={"gate": gate}),
    }
    routes = {"chat": {"stage": "writer"}, "transcriptions": {"stage": "listener"}}
    with embedded({"stages": stages, "serve": {"routes": routes}}) as running:
        yield running


def speak(server, text, **fields):
    return server.openai.audio.speech.create(model="", input=text, **{"voice": "alloy"} | fields)


def heard(wav):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"},
    }


@pytest.mark.parametrize("text", ["One sentence.", "It is. Two of them."])
@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp3", "mp3"), ("opus", "opus"), ("aac", "aac"), ("flac", "flac"), ("wav", "pcm_s16le")],
)
def test_speech_comes_in_the_format_that_was_asked_for(server, format, codec, text):
    steps_before = server.load()["stages"]["writer"]["steps"]
    data = speak(server, text, response_format=format).content
    with av.open(io.BytesIO(data)) as file:
        assert file.streams.audio[0].codec_context.codec.canonical_name == codec
    clip, wanted = Audio.read(data), Audio.join(map(steps.tone, re.split(r"(?<=\.) ", text)))
    assert clip.seconds == pytest.approx(wanted.seconds, abs=0.15)
    if format in ("wav", "flac"):
        assert np.abs(clip.samples - wanted.samples).max() < 1e-4
    assert server.load()["stages"]["writer"]["steps"] == steps_before


def test_raw_samples_are_at_24_khz_and_a_whole_wav_states_its_length(server):
    assert len(speak(server, "0123456789", response_format="pcm", speed=2).content) == 24_000
    for text, extra in (("0123456789", {}), ("Hello. Bye.", {"stream": False})):
        data = speak(server, text, response_format="wav", extra_body=extra).content
        with wave.open(io.BytesIO(data)) as file:
            assert file.getnframes() == steps.RATE


def test_the_first_sentence_arrives_before_the_second_is_spoken(server, gate):
    body = {"input": "Hello there. Wait for it.", "response_format": "wav"}
    with server.http.stream("POST", SPEECH, json=body) as response:
        pieces, data = response.iter_bytes(), b""
        while len(data) < steps.RATE:
            data += next(pieces)
        gate.touch()
        assert Audio.read(data + b"".join(pieces)).seconds == 2.4
    with server.http.stream("POST", SPEECH, json=body | {"stream_format": "sse"}) as response:
        *deltas, last = events(response)
    usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    assert last == {"type": "speech.audio.done", "usage": usage} and len(deltas) > 1
    assert Audio.read(b"".join(content(each["audio"]) for each in deltas)).seconds == 2.4


def test_speech_that_fails_midway_does_not_look_complete(server):
    with pytest.raises(httpx2.RemoteProtocolError):
        server.http.post(SPEECH, json={"input": "Hello there. Raise it.", "response_format": "wav"})


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"response_format": "aiff"}, "supported: mp3, opus"),
        ({"voice": "Morgan"}, "supported: default, alloy"),
    ],
)
def test_speech_that_cannot_be_made_so_is_refused(server, fields, told):
    with pytest.raises(openai.BadRequestError, match=told):
        speak(server, "Hello.", **fields)


def test_instructions_that_a_voice_cannot_follow_give_a_warning(server):
    body = {"input": "Hello.", "response_format": "pcm"}
    plain, told = (server.http.post(SPEECH, json=body | e) for e in ({}, {"instructions": "Sing."}))
    assert told.content == plain.content and "x-omnistage-warnings" not in plain.headers
    assert "instructions: stage 'voice' takes none" in told.headers["x-omnistage-warnings"]


def test_markup_in_a_text_to_speak_is_not_read_aloud(server):
    def spoken(text):
        return speak(server, text, response_format="pcm").content

    assert spoken("# Tea\n---\n- Read [it](https://a.example/b).") == spoken("Tea\nRead it.")
    assert len(spoken("\U0001f600")) < 10


def test_the_listed_voices_can_be_asked_for_and_get_their_instructions(server):
    assert server.http.get("/v1/audio/voices").json()["voices"] == [
        {"id": "default", "name": "default"}
    ]
    with embedded({"stages": {"voice": step("actor")}}) as actor:
        names = [each["id"] for each in actor.http.get("/v1/audio/voices").json()["voices"]]
        wishes = [{"voice": name} for name in (*names, "alloy")] + [{"instructions": "Sing."}]
        wavs = [speak(actor, "Hi.", response_format="wav", **each).content for each in wishes]
    assert names == ["default", "al", "berta"]
    assert [Audio.read(wav).seconds for wav in wavs] == [0.5, 0.5, 0.8, 0.5, 1.0]


def test_a_later_stage_can_have_the_last_word_on_speech():
    stages = {"voice": step("tone"), "mix": step("quieter", inputs={"clip": "voice.value"})}
    with embedded(
        {"stages": stages, "serve": {"routes": {"speech": {"output": "mix.value"}}}}
    ) as s:
        clip = Audio.read(speak(s, "It is. Two.", response_format="wav").content)
    assert np.abs(clip.samples - steps.tone("It is. Two.").samples / 2).max() < 1e-4


def test_one_choice_carries_text_and_audio(server):
    messages = [*user("Earlier."), {"role": "assistant", "content": "Yes."}]
    messages += user([heard(Audio(np.zeros(8000), 16_000).wav())])
    asked = {"model": "", "messages": messages, "modalities": ["text", "audio"]}
    answer = server.openai.chat.completions.create(
        audio={"voice": "alloy", "format": "wav"}, **asked
    )
    (choice,) = openai.types.chat.ChatCompletion.model_validate(answer.to_dict()).choices
    text = "after 2: It lasted 0.5 s. "
    assert choice.message.content == choice.message.audio.transcript == text
    assert content(choice.message.audio.data)[44:] == steps.tone(text.strip()).wav()[44:]
    audio = {"voice": "alloy", "format": "pcm16"}
    with server.openai.chat.completions.stream(audio=audio, **asked) as stream:
        deltas = [e.chunk.choices[0].delta for e in stream if e.type == "chunk"]
        (choice,) = stream.get_final_completion().choices
    assert choice.message.content == choice.message.audio.transcript == text
    sound = b"".join(content(each.audio.data) for each in deltas if each.audio and each.audio.data)
    assert len(sound) == 2 * 24_000 * 2.5


@pytest.mark.parametrize("format", ["pcm16", "mp3"])
def test_a_chats_streamed_sound_can_be_joined_before_it_is_decoded(server, format):
    asked = {"model": "", "messages": user("One. Second one. And a third one.")}
    asked |= {"modalities": ["audio"], "audio": {"voice": "alloy", "format": format}}
    with server.openai.chat.completions.stream(**asked) as stream:
        sounds = [e.chunk.choices[0].delta.audio for e in stream if e.type == "chunk"]
        joined = stream.get_final_completion().choices[0].message.audio.data
    pieces = [content(each.data) for each in sounds if each and each.data]
    assert len(pieces) > 2 and content(joined) == b"".join(pieces)


def test_only_the_stages_that_the_modalities_need_run(server):
    before = server.load()["stages"]["voice"]["steps"]
    message = (
        server.openai.chat.completions.create(model="", messages=user("Hi.")).choices[0].message
    )
    assert (message.content, message.audio) == ("Hi. ", None)
    assert server.load()["stages"]["voice"]["steps"] == before
    answer = server.openai.chat.completions.create(
        model="", messages=user("Hi."), modalities=["audio"]
    )
    message = answer.choices[0].message
    assert (message.content, message.audio.transcript) == (None, "Hi. ")


def test_a_transcription_is_json_text_or_a_stream(server):
    create = server.openai.audio.transcriptions.create
    asked = {"model": "pipeline", "file": Audio(np.zeros(4000), 8000).wav()}
    assert create(**asked).text == create(response_format="text", **asked) == "It lasted 0.5 s."
    assert [*create(stream=True, **asked)][-1].text == "It lasted 0.5 s."
    with pytest.raises(openai.BadRequestError, match="supported: json, text"):
        create(response_format="srt", **asked)
    with pytest.raises(openai.BadRequestError, match="file: "):
        create(model="pipeline", file=b"not a sound")


@pytest.mark.parametrize(
    "field", [{"prompt": "Hale"}, {"include": ["logprobs"]}, {"languages": ["en", "fr"]}]
)
def test_a_field_that_a_transcriber_cannot_apply_is_refused_by_name(server, field):
    with pytest.raises(openai.BadRequestError) as refused:
        server.openai.audio.transcriptions.create(model="", file=steps.tone("Hi").wav(), **field)
    assert [refused.value.param] == [*field]


def test_a_model_that_cannot_translate_says_so(server):
    response = server.http.post("/v1/audio/translations", files={"file": steps.tone("Hi").wav()})
    assert "stage 'listener' cannot translate" in refusal(response)


@pytest.mark.system
def test_voice_chat_speaks_hears_and_talks_with_no_config():
    question = "What is the capital of France?"
    with embedded("voice_chat") as server:
        client, model = server.openai, {"model": "voice_chat"}
        mp3 = speak(server, f"Good morning. {question}", extra_body={"steady": True}).content
        create = client.audio.transcriptions.create
        assert "capital of france" in create(file=mp3, language="en", **model).text.lower()
        told = create(file=mp3, response_format="verbose_json", temperature=0.0, **model)
        assert told.language == "en" and 0 < told.segments[-1].end <= told.duration
        told = create(
            file=mp3, response_format="verbose_json", timestamp_granularities=["word"], **model
        )
        assert told.words[0].word.lower() == "good"
        assert re.match(
            r"1\n00:00:00,\d{3} --> 00:00:0\d,\d{3}\n",
            create(file=mp3, response_format="srt", **model),
        )
        assert create(file=mp3, response_format="vtt", **model).startswith("WEBVTT\n\n1\n00:00:00.")
        wav = speak(server, question, response_format="wav", extra_body={"steady": True}).content
        answer = client.chat.completions.create(
            messages=user([heard(wav)]),
            modalities=["text", "audio"],
            max_tokens=12,
            audio={"voice": "alloy", "format": "flac"},
            extra_body={"steady": True},
            **model,
        )
        message = answer.choices[0].message
        assert "Paris" in message.content and answer.usage.completion_tokens > 3
        assert "paris" in create(file=content(message.audio.data), **model).text.lower()


@pytest.mark.system
def test_an_omni_model_takes_a_picture_and_a_sound_and_speaks(tmp_path):
    source = tiny_omni.config(tiny_omni.build(tmp_path))
    params = tiny_omni.params()
    image, wav = Image.new("RGB", (56, 56), "blue"), steps.tone("hello").wav()
    with SyncOrchestrator(source) as omni:
        inputs = {"prompt": "Hi", "image": image, "audio": Audio.read(wav), "speaker": "Ethan"}
        result = omni.generate(inputs, seed=7, params=params)
    parts = [{"type": "image_url", "image_url": {"url": url_of(png(image))}}, heard(wav)]
    with embedded(source.data) as server:
        answer = server.openai.chat.completions.create(
            model="",
            messages=user([*parts, {"type": "text", "text": "Hi"}]),
            seed=7,
            modalities=["text", "audio"],
            audio={"voice": "Ethan", "format": "wav"},
            extra_body={"params": params},
        )
        with pytest.raises(openai.BadRequestError, match="in a chat"):
            speak(server, "Hello.")
        voices = server.http.get("/v1/audio/voices").json()["voices"]
        first, second = ([heard(steps.tone(text).wav())] for text in ("hello", "hello again"))
        counts = [
            server.openai.chat.completions.create(
                model="",
                messages=[*user(earlier), {"role": "assistant", "content": None}, *user(last)],
                max_tokens=1,
            ).usage.prompt_tokens
            for last in ("Hi", first)
            for earlier in (first, second, [*second, {"type": "text", "text": "Hi"}])
        ]
    assert counts[0] < counts[1] < counts[2] and counts[3] < counts[4] < counts[5]
    assert {"id": "Ethan", "name": "Ethan"} in voices
    message = answer.choices[0].message
    assert message.content == result["thinker"].text
    assert content(message.audio.data)[44:] == result["token2wav"].audio.wav()[44:]
