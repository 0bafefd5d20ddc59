"""Whisper's prompt, segments and conversations, against stock with whisper-tiny."""

import numpy as np
import pytest
import torch
from transformers import pipeline

from omnistage import Audio, InvalidRequest, TextDelta
from tests.support import together
from tests.support.audio import SENTENCES, room, spoken_sentences
from tests.support.task import SPEECH, asking, batches, inline, rows_through

pytestmark = pytest.mark.system
WHISPER, RATE = "openai/whisper-tiny", 16_000
PROMPT = "The grey harbour was our favourite harbour."


@pytest.fixture(scope="module")
def speech():
    return [clip.mono(RATE) for clip in spoken_sentences()]


@pytest.fixture(scope="module")
def stock():
    return pipeline(SPEECH, WHISPER)


@pytest.fixture(scope="module")
def whisper():
    with inline(WHISPER, device="cpu", defaults={"num_beams": 1}) as omni:
        yield omni


def noise(seconds, level=0.002):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


def streamed(omni, *parts, **params):
    with omni.stream({"audio": Audio(np.concatenate(parts), RATE)} | params) as events:
        *events, result = events
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == result["t"].text
    return result


def test_a_prompt_is_stocks_prompt_ids_and_a_long_one_is_cut_with_a_warning(whisper, stock, speech):
    ids = stock.tokenizer.get_prompt_ids(prompt := "good morning to you all and", "pt")
    wanted = stock(speech[1], prompt_ids=ids, num_beams=1)
    assert wanted != stock(speech[1], num_beams=1)
    assert streamed(whisper, speech[1], prompt=prompt)["t"].value == wanted
    result = streamed(whisper, speech[1], prompt=PROMPT * 100)
    assert "only the last 223 tokens" in str(result.warnings)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_segments_scores_are_the_models_own(whisper, stock, speech, beams):
    value = streamed(whisper, speech[1], return_segments=True, num_beams=beams)["t"].value
    (segment,) = value["segments"]
    assert value["language"] == "en" and segment["text"].strip() == SENTENCES[1]
    model = stock.model
    features = stock.feature_extractor(speech[1], sampling_rate=RATE, return_tensors="pt")
    settings = {"return_timestamps": True, "return_dict_in_generate": True, "output_scores": True}
    ((wanted,),) = model.generate(**features, **settings)["segments"]
    assert segment["tokens"] == wanted["tokens"].tolist()
    scores = torch.stack(wanted["result"]["scores"]).log_softmax(-1)
    mean = scores.max(-1).values.mean().item()  # The beams agree with the greedy search here.
    assert segment["avg_logprob"] == pytest.approx(mean, abs=1e-3)
    start = torch.tensor([[model.generation_config.decoder_start_token_id]])
    chances = model(**features, decoder_input_ids=start).logits[0, 0].softmax(-1)
    no_speech = chances[model.generation_config.no_timestamps_token_id - 1].item()
    assert segment["no_speech_prob"] == pytest.approx(no_speech, rel=0.01)


def test_segments_cost_no_forward_and_share_a_batch_with_plain_requests(whisper, speech):
    clips, counts = [Audio(speech[0], RATE)], []
    for params in ({"return_timestamps": True}, {"return_segments": True}):
        with rows_through("WhisperDecoderLayer") as rows:
            together(whisper, asking("audio", clips, **params))
        counts.append(len(rows))
    requests = asking("audio", clips) + asking("audio", clips, return_segments=True)
    assert counts[0] == counts[1] and batches(together(whisper, requests)) == [2, 2]


@pytest.mark.parametrize("samples", [np.zeros(3 * RATE), noise(35), noise(3, 0.1)])
def test_a_prompt_is_not_repeated_for_silence_or_noise(whisper, samples):
    assert streamed(whisper, samples, prompt=PROMPT)["t"].text == ""


def test_segments_keep_their_times_across_long_silences(whisper, speech):
    """The last sentence begins just before a window ends, where Whisper overlooks it."""
    parts = noise(40), speech[0], noise(47), speech[1]
    value = streamed(whisper, *parts, return_segments=True)["t"].value
    assert [each["text"].strip() for each in value["segments"]] == SENTENCES
    times = [each[edge] for each in value["segments"] for edge in ("start", "end")]
    assert times == pytest.approx(np.cumsum([len(part) / RATE for part in parts]), abs=1)
    assert value["language"] == "en" and value["segments"][0]["seek"] == 3000


def test_the_language_is_the_one_that_stock_detects_where_the_sound_begins(whisper, stock, speech):
    hush = room(35, 0.01)
    features = stock.feature_extractor(hush, sampling_rate=RATE, return_tensors="pt")
    guess = stock.tokenizer.decode(stock.model.detect_language(features.input_features))
    alone, led = (
        streamed(whisper, *parts, return_segments=True)["t"]
        for parts in ([hush[: 30 * RATE]], [hush, speech[1]])
    )
    assert f"<|{alone.value['language']}|>" == guess != "<|en|>"
    assert (led.value["language"], led.text) == ("en", SENTENCES[1])


def test_a_conversations_sound_is_replaced_by_its_transcripts(whisper, speech):
    first, second = ({"type": "audio", "audio": Audio(each, RATE)} for each in speech)
    calling = {"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi."}, first]}, calling]
    output = whisper.generate({"messages": messages, "audio": second["audio"]})["t"]
    assert output.value["messages"] == [
        {"role": "user", "content": f"Hi.\n{SENTENCES[0]}"},
        calling,
    ]
    assert output.text == SENTENCES[1]
    by_path = [{"role": "user", "content": [{"type": "audio", "audio": "question.wav"}]}]
    with pytest.raises(InvalidRequest, match="or a file's bytes, got str"):
        whisper.generate({"messages": by_path})
