"""Trained models give their stock pipelines' results. A Piper voice speaks the test clips."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import WhisperConfig, pipeline

from omnistage import Audio, InvalidRequest, Request, TextDelta
from tests.support import ROOT, together
from tests.support.audio import SENTENCES, encoded, room, spoken_sentences
from tests.support.task import SPEECH, asking, assert_stock, batches, inline, rows_through

pytestmark = pytest.mark.system
WHISPER = "openai/whisper-tiny"
QUICK = {"num_beams": 1, "language": "en"}


@pytest.fixture(scope="module")
def speech():
    return spoken_sentences()


@pytest.fixture(scope="module")
def whisper():
    with inline(WHISPER, device="cpu") as omni:
        yield omni


def test_whisper_hears_clips_of_any_rate_in_one_batch(whisper, speech):
    clips = [speech[0], Audio(np.stack([speech[1].mono(44_100)] * 2), 44_100)]
    results = together(whisper, asking("audio", clips, **QUICK))
    assert [result["t"].text for result in results] == SENTENCES and batches(results) == [2, 2]
    assert_stock(results, SPEECH, WHISPER, clips, **QUICK)


def test_whisper_encodes_a_clip_once_though_it_detects_the_language(whisper, speech):
    with rows_through("WhisperEncoderLayer") as rows:
        results = together(whisper, asking("audio", speech[:1]))
    assert rows == [1] * 4
    assert_stock(results, SPEECH, WHISPER, speech[:1])


@pytest.mark.parametrize(
    ("params", "pause", "least"),
    [(QUICK, 0, 12), ({}, 0, 1), (QUICK, 26, 5), (QUICK | {"chunk_length_s": 4}, 0, 0)],
    ids=["greedy", "beams", "two windows", "chunks"],
)
def test_a_transcript_streams_as_it_is_decoded(whisper, speech, params, pause, least):
    clip = Audio.join([*speech, Audio(np.zeros(22_050 * pause), 22_050), *speech[: pause and 2]])
    with whisper.stream({"audio": clip}, params={"t": params}) as events:
        *events, result = events
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(deltas) >= least and "".join(deltas) == (result["t"].text if least else "")
    assert "short story" in result["t"].text


def test_no_word_of_a_silent_window_is_streamed(whisper):
    with whisper.stream({"audio": Audio(np.zeros(48_000), 16_000)}, params={"t": QUICK}) as events:
        assert not any(isinstance(event, TextDelta) for event in events)


def test_a_short_clip_passes_a_long_one_between_two_of_its_windows(whisper, speech):
    long = Audio.join([speech[0], Audio(np.zeros(22_050 * 29), 22_050), speech[1]])
    with whisper.generate_many(asking("audio", [long, speech[0]], **QUICK)) as outcomes:
        (first, _), (_, result) = outcomes
    assert first == 1 and "short story" in result["t"].text
    assert_stock([result], SPEECH, WHISPER, [long], return_timestamps=True, **QUICK)


def test_whisper_hears_no_words_in_silence_or_noise_and_still_hears_faint_speech(whisper, speech):
    spoken = speech[0].mono(16_000)
    late = np.concatenate([room(33, 0.003), spoken])
    clips = [Audio(x, 16_000) for x in (np.zeros(48_000), room(3, 0.01), spoken * 0.003, late)]
    results = together(whisper, asking("audio", clips, **QUICK))
    assert [result["t"].text for result in results] == ["", "", SENTENCES[0], SENTENCES[0]]
    (chunk,) = results[3]["t"].value["chunks"]
    assert chunk["timestamp"][0] >= 30


def test_word_timestamps_leave_the_model_as_it_was(whisper, speech):
    def note(module, *_):
        # A config's class that is imported before the stage starts must be followed too.
        if type(module).__name__ == "WhisperDecoder" and isinstance(module.config, WhisperConfig):
            attentions.append(module.config._attn_implementation)

    attentions, timed = [], asking("audio", speech[:1], return_timestamps="word", **QUICK)
    with torch.nn.modules.module.register_module_forward_hook(note):
        results = together(whisper, timed) + together(whisper, asking("audio", speech[:1], **QUICK))
    assert len(results[0]["t"].value["chunks"]) == 5
    assert (attentions[0], attentions[-1]) == ("eager", "sdpa")


def test_whisper_samples_by_each_requests_own_seed(whisper, speech):
    params = QUICK | {"temperature": 2.0, "max_new_tokens": 6}
    requests = [Request({"audio": speech[0]}, params={"t": params}, seed=n) for n in (1, 2)]
    texts = [result["t"].text for result in together(whisper, requests)]
    stock = pipeline(SPEECH, WHISPER)
    torch.manual_seed(2)
    assert texts[0] != texts[1] == stock(speech[0].mono(16_000), **params)["text"].strip()


@pytest.mark.parametrize("key", ["langauge", "custom_generate"])
def test_generate_takes_only_its_settings(whisper, speech, key):
    with pytest.raises(InvalidRequest, match=f"unknown key '{key}'"):
        whisper.generate({"audio": speech[0], "generate_kwargs": {key: "en"}})


@pytest.mark.real_processes
def test_the_command_line_transcribes_an_mp3_given_only_the_models_name(speech, tmp_path):
    mp3 = encoded(np.stack([speech[1].mono(44_100)] * 2), 44_100, "mp3", "mp3")
    (tmp_path / "question.mp3").write_bytes(mp3)
    command = ["run", WHISPER, "--file", "audio=question.mp3", "--out", "o"]
    shown = subprocess.check_output([sys.executable, "-m", "omnistage", *command], cwd=tmp_path)
    record = json.loads((tmp_path / "o/manifest.jsonl").read_text())
    assert record["stages"]["model"]["text"] == SENTENCES[1] and SENTENCES[1] in shown.decode()


def test_wav2vec2_is_never_padded_as_that_would_change_what_it_hears(speech):
    with inline(model := "facebook/wav2vec2-base-960h") as omni:
        results = together(omni, asking("audio", speech))
    assert batches(results) == [1, 1] and results[0]["t"].text.startswith("GOOD MORNING")
    assert_stock(results, SPEECH, model, speech)


def test_a_sentiment_model_labels_texts_in_one_batch():
    texts = ["I loved it.", "What a dull and dreadful waste of an evening."]
    with inline(model := "distilbert/distilbert-base-uncased-finetuned-sst-2-english") as omni:
        results = together(omni, texts)
    assert [result["t"].label for result in results] == ["POSITIVE", "NEGATIVE"]
    assert batches(results) == [2, 2]
    assert_stock(results, "text-classification", model, texts)


def test_a_resnet_labels_pictures_of_any_size_in_one_batch():
    images = [Image.open(ROOT / "docs/painter.png").crop((0, 0, n, 90)) for n in (64, 200)]
    with inline(model := "microsoft/resnet-50") as omni:
        results = together(omni, asking("image", images))
    assert batches(results) == [2, 2]
    assert_stock(results, "image-classification", model, images)
