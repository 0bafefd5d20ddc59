"""Qwen3-Omni's three stages, with tiny random weights, against the whole model's `generate`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMultimodalLM, AutoProcessor

from omnistage import (
    Audio,
    ConfigError,
    InvalidRequest,
    Progress,
    Request,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.config.loading import read_source
from tests.stage_configs.tiny_omni import check_quantized
from tests.support import together
from tests.support.generators import omni as family
from tests.support.generators import saved
from tests.support.generators.parts import picture

SHIPPED = read_source("qwen3_omni")
STAGES = list(SHIPPED.data["stages"])


def config(model, **changes):
    stages = {
        name: stage | {"model": str(model), "inline": True} | changes.get(name, {})
        for name, stage in SHIPPED.data["stages"].items()
    }
    return replace(SHIPPED, data={"stages": stages})


def limits(tokens, codes):
    return {"thinker": {"max_tokens": tokens}, "talker": {"max_tokens": codes}}


def request(i):
    inputs, settings = family.request(i)
    inputs |= {"prompt": inputs.pop("text"), "speaker": settings["speaker"]}
    lengths = settings["thinker_max_new_tokens"], settings["talker_max_new_tokens"]
    return Request(inputs, i, limits(*lengths))


def check(result, wanted):
    assert result["thinker"].text == wanted["text"] != "" and wanted["audio"].std() > 0.01
    np.testing.assert_allclose(result["code2wav"].audio.samples, wanted["audio"], atol=1e-6)


def said(folder, words, seed, tokens, codes, **more):
    messages = [{"role": "user", "content": [{"type": "text", "text": words}]}]
    lengths = {"thinker_max_new_tokens": tokens, "talker_max_new_tokens": codes}
    return family.answer(str(folder), messages, seed, **lengths, **more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved("qwen3_omni", tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def omni(folder):
    with SyncOrchestrator(config(folder)) as omni:
        yield omni


def test_text_sound_and_pictures_equal_generate_alone_and_in_a_batch(omni, folder):
    requests = [request(i) for i in range(4)]
    results = together(omni, requests)
    for i, (each, result) in enumerate(zip(requests, results, strict=True)):
        check(result, wanted := family.stock(folder, i, i))
        check(omni.generate(each.inputs, seed=i, params=each.params), wanted)
    for stage in ("thinker", "talker"):
        assert omni.health()[stage][0].mode == "layers"
        assert max(result.stats[stage].largest_batch for result in results) > 1


def test_a_conversation_over_a_plain_edge_equals_generate(folder):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Well?")]
    messages = [{"role": role, "content": [{"type": "text", "text": t}]} for role, t in turns]
    plain = config(folder, talker={"inputs": {"thoughts": "thinker.thoughts"}})
    with SyncOrchestrator(plain) as omni:
        result = omni.generate({"messages": messages}, seed=3, params=limits(4, 12))
        parts = [{"type": "audio", "audio": Audio(np.sin(np.arange(8000)), 16_000)}, "Hi"]
        history = [messages[0], {"role": "user", "content": parts}, messages[2]]
        spoken = [
            omni.generate(inputs, seed=3, params=limits(4, 12))
            for inputs in (
                {"history": history, "prompt": "Well?"},
                {"messages": history + messages[3:]},
            )
        ]
    assert spoken[0]["code2wav"].audio == spoken[1]["code2wav"].audio
    assert spoken[0]["thinker"].usage.prompt_tokens > result["thinker"].usage.prompt_tokens
    lengths = {"thinker_max_new_tokens": 4, "talker_max_new_tokens": 12}
    check(result, family.answer(folder, messages, 3, **lengths))


def test_text_streams_and_the_talker_does_not_wait_for_its_end(omni, folder):
    with omni.stream("Hi", seed=1, params=limits(9, 6)) as stream:
        *events, result = stream
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == result["thinker"].text
    assert [(e.step, e.total) for e in events if isinstance(e, Progress)] == [(1, 1)]
    check(result, said(folder, "Hi", 1, 9, 6))
    early = omni.generate("Hi", seed=1, params=limits(1024, 6), outputs=["code2wav"])
    assert "thinker" not in early.stats and early["code2wav"] == result["code2wav"]


def test_an_answer_of_one_token_is_spoken_though_generate_cannot(omni, folder):
    assert len(omni.generate("Hi", params=limits(1, 5))["talker"].codes) == 4
    with pytest.raises(RuntimeError):
        said(folder, "Hi", 0, 1, 5)


@pytest.mark.system
def test_both_models_end_at_their_own_end_tokens(omni, folder, tmp_path):
    """The checkpoint is edited so that its end tokens take the place of ones that it writes."""
    first = omni.generate("Hi", seed=0, params=limits(6, 8))
    token, code = first["thinker"].token_ids[-1], first["talker"].codes[-1][0]
    family.save_qwen3_omni(tmp_path)
    end = json.loads((tmp_path / "config.json").read_text())["im_end_token_id"]
    weights = load_file(tmp_path / "model.safetensors")
    weights["thinker.lm_head.weight"][end] = 1.01 * weights["thinker.lm_head.weight"][token]
    weights["talker.codec_head.weight"][102] = 1.2 * weights["talker.codec_head.weight"][code]
    save_file(weights, tmp_path / "model.safetensors")
    with SyncOrchestrator(config(tmp_path)) as ending:
        result = ending.generate("Hi", seed=0, params=limits(50, 200))
    assert (result["thinker"].finish_reason, result["talker"].finish_reason) == ("stop", "stop")
    check(result, said(tmp_path, "Hi", 0, 50, 200, thinker_eos_token_id=end))


@pytest.mark.parametrize("level", [1, 2])
def test_every_stage_sleeps_and_then_equals_generate_again(omni, folder, level):
    for stage in STAGES:
        omni.sleep(stage, level=level)
        omni.wake_up(stage)
    check(together(omni, [request(3)])[0], family.stock(folder, 3, 3))


def test_every_stage_is_quantized_and_stays_so_after_a_deep_sleep(omni, folder):
    with SyncOrchestrator(config(folder, **{s: {"quantization": "int8"} for s in STAGES})) as small:
        check_quantized(small, omni, request(3).inputs, limits(4, 6))


def test_code_to_wave_alone_decodes_a_chunk_in_each_step_and_checks_its_codes(folder):
    codes = torch.randint(64, (1, 4, 610), generator=torch.Generator().manual_seed(0))
    stage = config(folder, code2wav={"inputs": None}).data["stages"]["code2wav"]
    with SyncOrchestrator({"stages": {"wave": stage}}) as omni:
        with omni.stream({"codes": codes[0].T.tolist()}) as stream:
            *events, result = stream
        assert len(omni.generate({"codes": []})["wave"].audio.samples) == 0
        for frame in ([1, 2, 3], [1, 2, 3, 64]):
            with pytest.raises(InvalidRequest, match="frames of 4 codes, each below 64"):
                omni.generate({"codes": [frame]})
    assert [e.step for e in events if isinstance(e, Progress)] == [1, 2, 3]
    wave = AutoModelForMultimodalLM.from_pretrained(folder).code2wav.chunked_decode(codes)
    np.testing.assert_allclose(result["wave"].audio.samples, wave.detach().flatten(), atol=1e-6)


def test_an_unknown_speaker_and_a_checkpoint_without_a_talker_are_refused(omni, tmp_path):
    with pytest.raises(InvalidRequest, match="'Bob' is not one of chelsie, ethan"):
        omni.generate({"prompt": "a", "speaker": "Bob"})
    mute = {"model_type": "qwen3_omni_moe", "enable_audio_output": False}
    (tmp_path / "config.json").write_text(json.dumps(mute))
    with pytest.raises(ConfigError, match="has no talker"), SyncOrchestrator(config(tmp_path)):
        pass


@pytest.mark.system
def test_three_processes_equal_generate(folder):
    with SyncOrchestrator(config(folder, **{s: {"inline": False} for s in STAGES})) as omni:
        check(together(omni, [request(3)])[0], family.stock(folder, 3, 3))


@pytest.mark.system
@pytest.mark.parametrize(
    "option", [{"dtype": "bfloat16"}, {"quantization": "int4"}, {"quantization": "fp8"}], ids=str
)
def test_it_speaks_in_a_lower_precision(folder, option):
    with SyncOrchestrator(config(folder, **dict.fromkeys(STAGES, option))) as omni:
        results = together(omni, [request(2), request(3)])
    assert all(result["code2wav"].audio.samples.std() > 0.01 for result in results)


@pytest.mark.media
def test_a_video_equals_generate(omni, folder):
    frames = [picture(0).rotate(20 * turn) for turn in range(6)]
    result = omni.generate({"prompt": "What?", "video": frames}, seed=2, params=limits(5, 9))
    processor = AutoProcessor.from_pretrained(folder)
    content = [{"type": "video"}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    reading = {"fps": 2.0, "do_sample_frames": False, "return_tensors": "pt"}
    inputs = processor(text=text, videos=[frames], **reading)
    model = AutoModelForMultimodalLM.from_pretrained(folder)
    torch.manual_seed(2)
    tokens, wave = model.generate(**inputs, thinker_max_new_tokens=5, talker_max_new_tokens=9)
    words = processor.decode(tokens[0, inputs.input_ids.shape[1] :])
    check(result, {"text": words, "audio": wave.numpy().reshape(-1)})
