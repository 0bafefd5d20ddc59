"""A generating task streams its sound, survives a failed step, sleeps, and can be quantized."""

import numpy as np
import pytest
import torch
import transformers as hf

from omnistage import Audio, Chunk, InvalidRequest, Request, StageError, SyncOrchestrator, TextDelta
from omnistage.workers.model.merged import merger
from omnistage.workers.task.streams.codec import Windows
from omnistage.workers.task.streams.transcript import Transcript
from tests.support import eventually, function, together
from tests.support.generators import FAMILIES, assert_output, cases, save_csm, saved
from tests.support.task import inline, rows_through


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("generation")
    return lambda name: saved(name, parent)


@pytest.fixture(scope="module")
def csm(folder):
    with inline(folder("csm")) as omni:
        yield omni


def request(name, i, **more):
    inputs, params = FAMILIES[name].request(i)
    return inputs | params | {"seed": i} | more


def streamed(omni, request):
    with omni.stream(request) as events:
        *events, result = events
    return [event.value for event in events if isinstance(event, Chunk)], result


def assert_joined(chunks, result):
    whole = result["t"].audio.samples
    np.testing.assert_allclose(Audio.join(chunks).samples, whole, atol=1e-4 * abs(whole).max())


def test_the_first_sound_is_sent_after_a_few_frames(csm):
    chunks, result = streamed(csm, request("csm", 0, max_new_tokens=60))
    assert 10 < len(chunks) < 20 and chunks[0].seconds == 0.16
    assert_joined(chunks, result)


@pytest.mark.system
@pytest.mark.parametrize("name", cases(["dia", "vibevoice", "pocket_tts", "higgs", "musicgen"]))
def test_chunks_join_into_the_whole_sound_in_a_cloned_voice_too(folder, name):
    inputs, params = (FAMILIES[name].clone_request or FAMILIES[name].request)(1)
    with inline(folder(name)) as omni:
        chunks, result = streamed(omni, inputs | params | {"max_new_tokens": 90})
    assert len(chunks) > 2
    assert_joined(chunks, result)


@pytest.mark.system
def test_a_trained_codec_is_streamed_beyond_the_frames_that_were_checked(tmp_path):
    mimi = hf.MimiModel.from_pretrained("kyutai/mimi")
    save_csm(tmp_path, codec=mimi.config)
    model = hf.CsmForConditionalGeneration.from_pretrained(tmp_path)
    model.codec_model.load_state_dict(mimi.state_dict())
    model.save_pretrained(tmp_path)
    with inline(str(tmp_path)) as omni:
        chunks, result = streamed(omni, {"text": "Hello.", "max_new_tokens": 110})
    assert len(chunks) > 10
    assert_joined(chunks, result)


def test_a_codec_that_looks_far_ahead_is_not_streamed_and_health_says_so(folder):
    def level(module, args, output):
        return output / output.std() if type(module).__name__ == "MimiDecoder" else None

    with torch.nn.modules.module.register_module_forward_hook(level), inline(folder("csm")) as omni:
        assert "depends on codes far ahead" in omni.health()["t"][0].reason
        chunks, result = streamed(omni, request("csm", 0))
    assert not chunks and result["t"].audio.seconds


def test_a_request_without_a_cache_gets_its_sound_at_the_end(csm):
    chunks, result = streamed(csm, request("csm", 0, use_cache=False))
    assert chunks == [result["t"].audio]


def test_a_stream_that_proves_wrong_fails_its_request_and_is_not_tried_again(folder, monkeypatch):
    with inline(folder("csm")) as omni:
        decode = Windows.decode
        monkeypatch.setattr(Windows, "decode", lambda *given: -decode(*given))
        with pytest.raises(StageError, match="not the start of the result"):
            streamed(omni, request("csm", 0))
        chunks, result = streamed(omni, request("csm", 0))
        assert "stopped streaming" in omni.health()["t"][0].reason
    assert_output(result["t"], FAMILIES["csm"].stock(folder("csm"), 0, 0))
    assert not chunks


def test_a_later_stage_reads_the_chunks(folder):
    edge = {"from": "t.audio", "stream": "chunk", "each": True}
    stages = {
        "t": {"type": "task", "model": folder("csm"), "inline": True},
        "echo": function("echo", inputs={"prompt": edge}, inline=True),
    }
    with SyncOrchestrator({"stages": stages, "outputs": ["t", "echo"]}) as omni:
        result = omni.generate(request("csm", 0))
    assert len(result["echo"]) > 2
    assert_joined([each.value for each in result["echo"]], result)


def test_a_depth_decoder_runs_as_one_batch_for_requests_with_equal_settings(csm, folder):
    requests = [request("csm", i) for i in range(3)]
    together(csm, requests)
    with rows_through("CsmCodebooksHead") as rows:
        results = together(csm, [*requests, request("csm", 1, depth_decoder_temperature=0.1)])
    assert max(rows) == 3 and results[3]["t"].audio != results[1]["t"].audio
    for i in range(3):
        assert_output(results[i]["t"], FAMILIES["csm"].stock(folder("csm"), i, i))


def test_after_a_failed_step_requests_start_again_and_repeat_no_chunk(csm, folder, monkeypatch):
    run_linear, count = merger._Step._run_linear, iter(range(10**6))

    def failing(step, group):
        assert len(group) == 1 or next(count) != 12
        run_linear(step, group)

    monkeypatch.setattr(merger._Step, "_run_linear", failing)
    wanted = FAMILIES["csm"].stock(folder("csm"), 1, 1)
    with csm.stream(request("csm", 0, max_new_tokens=150)):
        chunks, result = streamed(csm, request("csm", 1))
    assert next(count) == 13
    assert_joined(chunks, result)
    assert_output(result["t"], wanted)
    eventually(lambda: csm.rpc("t", "jobs") == [0])


def test_a_request_that_fails_or_is_aborted_leaves_the_others_alone(csm, folder):
    with rows_through("CsmBackboneModel") as rows:
        with csm.stream(request("csm", 0, max_new_tokens=2000)):
            eventually(lambda: rows)
            bad, good = together(csm, [request("csm", 2, temperature=1e-45), request("csm", 1)])
        eventually(lambda: csm.rpc("t", "jobs") == [0])
    assert len(rows) < 1000 and isinstance(bad, StageError | InvalidRequest)
    assert_output(good["t"], FAMILIES["csm"].stock(folder("csm"), 1, 1))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_speech_stage_sleeps_and_wakes_as_it_was(folder, quantization):
    requests = [Request(request("csm", i)) for i in range(2)]
    with inline(folder("csm"), quantization=quantization) as omni:
        before = together(omni, requests)
        for level in (1, 2):
            omni.sleep("t", level=level)
            omni.wake_up("t")
            for old, new in zip(before, together(omni, requests), strict=True):
                assert_output(new["t"], {"audio": old["t"].audio.samples})
                assert new.stats["t"].counts["stacked_steps"]


def test_new_weights_reach_the_prepacked_layers(folder):
    model = hf.CsmForConditionalGeneration.from_pretrained(folder("csm"))
    with inline(folder("csm")) as omni:
        before = omni.generate(request("csm", 0))["t"].audio
        omni.update_weights("t", {"lm_head.weight": -model.lm_head.weight})
        assert omni.generate(request("csm", 0))["t"].audio != before


def test_an_omni_model_streams_its_text_and_then_its_speech(folder, monkeypatch):
    """Its codec drops some samples at every 300th frame, and so must the stream."""
    monkeypatch.setattr("omnistage.workers.task.pipelines.omni._MAX_CODES", 400)
    with inline(folder("qwen3_omni")) as omni:
        with omni.stream(
            {"text": "Hello.", "max_tokens": 5, "talker_min_new_tokens": 400}
        ) as events:
            *events, result = events
        assert not omni.generate(request("qwen3_omni", 0)).warnings
        assert not streamed(omni, {"text": "Hi.", "max_tokens": 2, "generation_mode": "text"})[0]
    events = [event for event in events if isinstance(event, TextDelta | Chunk)]
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(deltas) > 2 and "".join(deltas) == result["t"].text
    assert_joined([event.value for event in events[len(deltas) :]], result)
    assert len(events) > len(deltas) + 1
    assert "cut the speech short" in str(result.warnings)


def test_a_long_clip_is_cut_in_its_pauses_for_a_model_that_hears_short_ones(folder):
    rate, noise = 16_000, np.random.default_rng(0).normal(0, 0.1, 60 * 16_000).astype("float32")
    cuts = [24 * rate, 51 * rate]
    for cut in cuts:
        noise[cut - rate // 10 + 1 : cut + rate // 10 + 1] = 0
    stock = hf.pipeline("automatic-speech-recognition", folder("moonshine"))
    limits = {"max_new_tokens": 6, "num_beams": 1}
    texts = [stock(window, **limits)["text"] for window in np.split(noise, cuts)]
    asked = {"audio": Audio(noise, rate)} | limits
    with inline(folder("moonshine")) as omni, omni.stream(asked) as events:
        *events, result = events
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(deltas) > 6 and "".join(deltas) == result["t"].text == " ".join(texts).strip()


def test_no_text_is_sent_that_a_beam_which_has_ended_could_contradict():
    class Letters:
        def decode(self, tokens, skip_special_tokens):
            return "".join(map(chr, tokens))

    sent = []
    transcript = Transcript(Letters(), sent.append)
    transcript.on_loop(model := torch.nn.Identity())
    for beams in (["_a"], ["_ab"], ["_ab.", "_abc"], ["_abcd"], ["_abcde"], ["_abcdef"]):
        rows = torch.tensor([[*beam.encode()] for beam in beams])
        transcript.on_tokens(model, rows, rows[:, -1] == ord("."))
    assert sent == ["a"] and transcript.finish("ab.") and sent == ["a", "b."]
    assert not transcript.finish("x")
