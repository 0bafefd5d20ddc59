"""The routes that a generating model's folder gets, called with OpenAI's client."""

import base64
import json

import numpy as np
import openai
import pytest
import torch
from transformers import pipeline

from omnistage import Audio
from tests.support.generators import FAMILIES, cases, omni, saved
from tests.support.generators.parts import REF_TEXT, text, turn
from tests.support.server import content, embedded, picture, refusal, url_of, user

SPEECH = "/v1/audio/speech"


def assert_sounds_like(wav, wanted):
    got = Audio.read(wav).samples.reshape(-1)
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted.clip(-1, 1), atol=2e-3)


def speak(server, words, voice="alloy", **extras):
    fields = {"model": "", "input": words, "voice": voice, "response_format": "wav"}
    extras |= {"params": {"model": {"seed": 5}}}
    return server.openai.audio.speech.create(**fields, extra_body=extras).content


def test_the_speech_route_clones_a_voice_from_a_file_in_the_request(tmp_path):
    model, family = saved("csm", tmp_path), FAMILIES["csm"]
    inputs, params = family.clone_request(0)
    wav = inputs["ref_audio"].wav()
    with embedded(model) as server:
        assert_sounds_like(speak(server, text(0), **params), family.stock(model, 0, 5)["audio"])
        assert speak(server, text(0), "1", **params) != speak(server, text(0), **params)
        wanted, url = family.clone_stock(model, 0, 5)["audio"], url_of(wav, "audio/wav")
        for source in (url, base64.b64encode(wav).decode(), {"$audio": url}):
            cloned = speak(server, text(0), ref_audio=source, ref_text=REF_TEXT, **params)
            assert_sounds_like(cloned, wanted)
        form = {"input": text(0), "ref_text": REF_TEXT, "response_format": "wav"} | params
        form |= {"params[model][seed]": 5}
        assert server.http.post(SPEECH, data=form, files={"ref_audio": wav}).content == cloned
        (tmp_path / "voice.wav").write_bytes(wav)
        for source in (f"{server.url}/voice.wav", str(tmp_path / "voice.wav")):
            body = {"input": "Hi.", "ref_audio": source, "ref_text": REF_TEXT}
            assert "not a URL or a path" in refusal(server.http.post(SPEECH, json=body))
        assert "ref_text" in refusal(
            server.http.post(SPEECH, json={"input": "Hi.", "ref_audio": url})
        )
        assert "voice" in refusal(server.http.post(SPEECH, json={"input": "Hi.", "voice": "Ethan"}))


@pytest.mark.system
def test_a_description_of_music_is_not_split_into_sentences(tmp_path):
    model, words = saved("musicgen", tmp_path), "A slow waltz. It has drums."
    stock = pipeline("text-to-audio", model)
    torch.manual_seed(5)
    wanted = stock(words, generate_kwargs={"max_new_tokens": 10})["audio"]
    with embedded(model) as server:
        assert_sounds_like(speak(server, words, max_new_tokens=10), wanted)
        with pytest.raises(openai.BadRequestError, match="ref_audio"):
            speak(server, words, ref_audio="AAAA")


@pytest.mark.system
@pytest.mark.parametrize("name", cases(["moonshine", "voxtral"]))
def test_a_transcriber_gets_the_transcription_route(tmp_path, name):
    model, (inputs, params) = saved(name, tmp_path), FAMILIES[name].request(0)
    fields = {"model": "", "file": ("a.wav", inputs["audio"].wav()), "extra_body": params}
    with embedded(model) as server:
        answer = server.openai.audio.transcriptions.create(**fields)
        assert answer.text == FAMILIES[name].stock(model, 0, 0)["text"]
        with pytest.raises(openai.BadRequestError, match="response_format"):
            server.openai.audio.transcriptions.create(**fields, response_format="srt")


def test_janus_paints_on_the_image_route_and_writes_on_the_chat_route(tmp_path):
    model = saved("janus", tmp_path)
    extras = {"do_sample": True, "params": {"model": {"seed": 5}}}
    with embedded(model) as server:
        (made,) = server.openai.images.generate(prompt=text(0), extra_body=extras).data
        (wanted,) = FAMILIES["janus"].stock(model, 0, 5)["images"]
        np.testing.assert_allclose(np.int16(picture(made.b64_json)), np.int16(wanted), atol=1)
        pair = server.openai.images.generate(prompt=text(0), n=2, extra_body=extras).data
        assert len({each.b64_json for each in pair}) == 2
        chat = server.openai.chat.completions.create(model="", messages=user("Hi."), max_tokens=4)
        assert (len(chat.choices[0].message.content), chat.choices[0].finish_reason) == (
            4,
            "length",
        )


@pytest.mark.system
def test_an_omni_model_answers_a_chat_in_words_and_speech(tmp_path):
    model, limits = saved("qwen3_omni", tmp_path), {"talker_max_new_tokens": 8}
    messages = [turn("user", "Hi."), turn("assistant", "Hello."), turn("user", "Well?")]
    wanted = omni.answer(model, messages, 5, speaker="Chelsie", thinker_max_new_tokens=5, **limits)
    fields = {"model": "", "messages": messages, "max_tokens": 5, "temperature": 0}
    with embedded(model) as server:
        spoken = server.openai.chat.completions.create(
            **fields,
            modalities=["text", "audio"],
            audio={"voice": "Chelsie", "format": "wav"},
            extra_body=limits | {"params": {"model": {"seed": 5}}},
        )
        message = spoken.choices[0].message
        assert message.content == message.audio.transcript == wanted["text"]
        assert_sounds_like(content(message.audio.data), wanted["audio"])
        updates = server.openai.chat.completions.create(
            **fields,
            stream=True,
            audio={"voice": "Chelsie", "format": "pcm16"},
            extra_body={"talker_min_new_tokens": 240, "talker_max_new_tokens": 240},
        )
        sounds = [each.choices[0].delta.to_dict().get("audio", {}).get("data") for each in updates]
        assert len([*filter(None, sounds)]) > 2
        written = server.openai.chat.completions.create(**fields).choices[0].message
        assert (written.content, written.audio) == (wanted["text"], None)
        assert "in a chat" in refusal(server.http.post(SPEECH, json={"input": "Read this."}))


def test_speech_streams_within_each_sentence_and_in_their_order(tmp_path):
    body = {"input": "Hello there. It is noon.", "response_format": "pcm", "max_new_tokens": 12}
    body |= {"params": {"model": {"seed": 5}}}
    with embedded(saved("csm", tmp_path)) as server:
        lines = server.http.post(SPEECH, json=body | {"stream_format": "sse"}).text.splitlines()
        whole = server.http.post(SPEECH, json=body | {"stream": False}).content
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    deltas = [base64.b64decode(event["audio"]) for event in events[:-1]]
    assert len(deltas) > 8 and len(whole) == 2 * 2 * 12 * 1920
    assert b"".join(deltas) == whole


def test_a_transcript_streams_to_an_openai_client(tmp_path):
    inputs, _ = FAMILIES["moonshine"].request(1)
    fields = {"model": "", "file": inputs["audio"].wav()}
    with embedded(saved("moonshine", tmp_path)) as server:
        create = server.openai.audio.transcriptions.create
        *deltas, done = create(**fields, stream=True, extra_body={"max_new_tokens": 20})
        greedy = create(**fields, extra_body={"max_new_tokens": 20, "num_beams": 1})
    assert len(deltas) > 5 and "".join(each.delta for each in deltas) == done.text == greedy.text
