"""Qwen2.5-Omni's three stages, with tiny random weights, against the whole model's `generate`."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    Qwen2_5OmniForConditionalGeneration,
    Qwen2_5OmniProcessor,
    WhisperFeatureExtractor,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from omnistage import (
    Audio,
    Chunk,
    ConfigError,
    InvalidRequest,
    Progress,
    Request,
    StageAsleep,
    StageError,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.config.schema import load_config
from tests.stage_configs import tiny_omni
from tests.stage_configs.tiny_omni import SHORT, SYSTEM, check_quantized, config, params
from tests.support import pids, together

SHORT_IN_STOCK = {
    "thinker_max_new_tokens": 12,
    "talker_max_new_tokens": 24,
    "token2wav_num_steps": 3,
}
RANDOM = np.random.default_rng(0)
WIDE, TALL = (
    Image.fromarray(RANDOM.integers(0, 256, shape, np.uint8))
    for shape in ((56, 140, 3), (200, 90, 3))
)
HUM, HISS = (Audio(RANDOM.uniform(-0.5, 0.5, length), 16_000) for length in (8_000, 40_000))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_omni.build(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def omni(folder):
    with SyncOrchestrator(config(folder)) as omni:
        yield omni


class Stock:
    """The whole model's `generate`, on a prompt that is put together without our code."""

    def __init__(self, folder):
        self.model = Qwen2_5OmniForConditionalGeneration.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.ears = WhisperFeatureExtractor.from_pretrained(folder)
        self.eyes = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def inputs(self, prompt="", audio=(), images=(), history="", padding=1):
        """Only with padding does `generate` give the talker its start codes."""
        inputs, marks = {}, ""
        if images:
            inputs |= self.eyes(images, return_tensors="pt")
            inputs["thinker_pixel_values"] = inputs.pop("pixel_values")  # the talker refuses them
            for grid in inputs["image_grid_thw"]:
                marks += f"<|vision_bos|>{'<|IMAGE|>' * (grid.prod() // 4)}<|vision_eos|>"
        if audio:
            rows = [clip.mono(16_000) for clip in audio]
            heard = self.ears(
                rows, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt"
            )
            inputs["input_features"] = heard.input_features
            inputs["feature_attention_mask"] = heard.attention_mask
            encoder = self.model.thinker.model.audio_tower
            for count in encoder._get_feat_extract_output_lengths(heard.attention_mask.sum(1))[1]:
                marks += f"<|audio_bos|>{'<|AUDIO|>' * count}<|audio_eos|>"
        text = (
            f"<|im_start|>system\n{SYSTEM}<|im_end|>\n{history}"
            f"<|im_start|>user\n{marks}{prompt}<|im_end|>\n<|im_start|>assistant\n"
        )
        tokens = self.tokenizer(text, return_tensors="pt")
        return inputs | {k: torch.nn.functional.pad(v, (padding, 0)) for k, v in tokens.items()}

    def check(self, result, request, seed, speaker="Chelsie", padding=1, **settings):
        inputs = self.inputs(**request, padding=padding)
        settings = SHORT_IN_STOCK | settings
        torch.manual_seed(seed)
        tokens, wave = self.model.generate(**inputs, speaker=speaker, **settings)
        prompt_length = inputs["input_ids"].shape[1]
        answer, thinker = tokens[0, prompt_length:].tolist(), result["thinker"]
        assert (thinker.token_ids, thinker.usage.prompt_tokens) == (answer, prompt_length - padding)
        assert thinker.text == self.tokenizer.decode(answer, skip_special_tokens=True)
        assert wave.std() > 0.01 and wave.abs().max() < 1  # neither silent nor clipped
        audio = result["token2wav"].audio
        assert audio.sample_rate == 24_000
        np.testing.assert_array_equal(audio.samples, wave.numpy())


@pytest.fixture(scope="module")
def stock(folder):
    return Stock(folder)


REQUESTS = {
    "text": {"prompt": "Hello there"},
    "long text": {"prompt": "Many words. " * 90},
    "sound alone": {"audio": [HUM]},
    "stereo": {"prompt": "Who?", "audio": [Audio(HISS.samples.reshape(2, -1), 22_050)]},
    "picture": {"prompt": "What is this?", "images": [WIDE]},
    "all": {"prompt": "Compare", "images": [WIDE, TALL], "audio": [HISS, HUM]},
}


@pytest.mark.parametrize("speaker", ["Chelsie", "Ethan"])
@pytest.mark.parametrize("name", REQUESTS)
def test_text_and_audio_equal_generate_after_manual_seed(omni, stock, name, speaker):
    result = omni.generate(REQUESTS[name] | {"speaker": speaker}, seed=5, params=SHORT)
    stock.check(result, REQUESTS[name], 5, speaker)


def test_the_defaults_are_those_of_generate_and_both_models_end_by_themselves(omni, stock):
    result = omni.generate(request := REQUESTS["picture"], seed=1)
    assert (result["thinker"].finish_reason, result["talker"].finish_reason) == ("stop", "stop")
    assert len(result["talker"].codes) > len(result["thinker"].token_ids) and not result.warnings
    defaults = {"thinker_max_new_tokens": 1024, "talker_max_new_tokens": 4096}
    stock.check(result, request, 1, token2wav_num_steps=10, **defaults)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"talker": {"temperature": 0}}, {"talker_do_sample": False}),
        ({"thinker": {"max_tokens": 2}}, {"thinker_max_new_tokens": 2}),
        ({"thinker": {"repetition_penalty": 3.0}}, {"thinker_repetition_penalty": 3.0}),
        ({"talker": {"max_tokens": 3}}, {"talker_max_new_tokens": 3}),
        (
            {"talker": {"top_k": 0, "top_p": 0.5, "temperature": 0.4, "repetition_penalty": 2.0}},
            {"talker_top_k": 0, "talker_top_p": 0.5}
            | {"talker_temperature": 0.4, "talker_repetition_penalty": 2.0},
        ),
        (
            {"token2wav": {"guidance_scale": 2.0, "sway_coefficient": 0.5}},
            {"token2wav_guidance_scale": 2.0, "token2wav_sway_coefficient": 0.5},
        ),
    ],
)
def test_parameters_mean_what_they_do_in_generate(omni, stock, ours, theirs):
    result = omni.generate(request := REQUESTS["text"], seed=2, params=params(**ours))
    stock.check(result, request, 2, **theirs)


def test_a_thinker_that_samples_equals_generate_seeded_again_for_the_talker(
    omni, stock, monkeypatch
):
    def seeded(*args, generate=stock.model.talker.generate, **kwargs):
        torch.manual_seed(3)
        return generate(*args, **kwargs)

    monkeypatch.setattr(stock.model.talker, "generate", seeded)
    result = omni.generate("Hi", seed=3, params=params(thinker={"top_p": 0.9}))
    stock.check(result, {"prompt": "Hi"}, 3, thinker_do_sample=True, thinker_top_p=0.9)


def test_messages_carry_earlier_turns_and_their_own_pictures(omni, stock):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": [{"type": "image", "image": TALL}, "See"]},
    ]
    history = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
    result = omni.generate({"messages": messages}, seed=4, params=SHORT)
    stock.check(result, {"prompt": "See", "images": [TALL], "history": history}, 4)
    inputs = {"history": messages[:2], "prompt": "See", "audio": HUM}
    result = omni.generate(inputs, seed=4, params=SHORT)
    stock.check(result, {"prompt": "See", "audio": [HUM], "history": history}, 4)


def test_requests_that_overlap_share_forwards_and_equal_their_runs_alone(omni, stock):
    longer = params(thinker={"max_tokens": 30}, talker={"max_tokens": 40})
    requests = [Request(inputs, seed, longer) for seed, inputs in enumerate(REQUESTS.values())]
    results = together(omni, requests)
    for seed, (result, inputs) in enumerate(zip(results, REQUESTS.values(), strict=True)):
        stock.check(result, inputs, seed, thinker_max_new_tokens=30, talker_max_new_tokens=40)
    for stage in ("thinker", "talker"):
        assert omni.health()[stage][0].mode == "layers"
        assert max(result.stats[stage].largest_batch for result in results) > 1


def test_a_plain_edge_gives_the_same_and_shows_the_thoughts(folder, stock):
    plain = config(folder, talker={"inputs": {"thoughts": "thinker.thoughts"}})
    with SyncOrchestrator(plain) as omni:
        result = omni.generate(request := REQUESTS["all"], seed=6, params=SHORT)
    stock.check(result, request, 6)
    (chunk,) = result["thinker"].thoughts
    assert chunk["states"].shape == (result["thinker"].usage.total_tokens + 2, 48)


def test_without_start_codes_it_equals_generate_on_an_unpadded_prompt(omni, folder, stock):
    with SyncOrchestrator(config(folder, talker={"as_padded": False})) as unpadded:
        for request in (REQUESTS["text"], REQUESTS["all"]):
            result = unpadded.generate(request, seed=6, params=SHORT)
            stock.check(result, request, 6, padding=0)
            usual = omni.generate(request, seed=6, params=SHORT)
            assert result["talker"].codes != usual["talker"].codes


def test_by_default_the_talker_reads_the_start_codes_that_an_unpadded_generate_leaves_out(
    omni, stock
):
    def end_of_the_talkers_prompt(call):
        seen = []

        def note(module, args, kwargs, output):
            if type(module) is type(talker.model):
                seen.append(kwargs["inputs_embeds"][0, -2:])

        with torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True):
            call()
        return seen[0]

    talker, inputs = stock.model.talker, stock.inputs("Hi", padding=0)
    ours = end_of_the_talkers_prompt(lambda: omni.generate("Hi", params=SHORT))
    bare = end_of_the_talkers_prompt(lambda: stock.model.generate(**inputs, **SHORT_IN_STOCK))
    codes = talker.get_input_embeddings().weight[[talker.codec_pad_token, talker.codec_bos_token]]
    added = codes @ talker.thinker_to_talker_proj.weight.T
    torch.testing.assert_close(ours, bare + added, atol=1e-4, rtol=0)


@pytest.mark.parametrize("level", [1, 2])
def test_every_stage_sleeps_and_then_equals_generate_again(omni, stock, level):
    for stage in SHORT:
        omni.sleep(stage, level=level)
    with pytest.raises(StageAsleep):
        omni.generate("Hi", params=SHORT)
    for stage in SHORT:
        omni.wake_up(stage)
    stock.check(omni.generate(request := REQUESTS["all"], seed=1, params=SHORT), request, 1)


def test_every_stage_is_quantized_and_stays_so_after_a_deep_sleep(omni, folder):
    with SyncOrchestrator(config(folder, **{s: {"quantization": "int8"} for s in SHORT})) as small:
        check_quantized(small, omni, REQUESTS["all"], SHORT)


@pytest.mark.media
def test_a_video_equals_generate(omni, folder, stock):
    frames = [WIDE.rotate(20 * turn) for turn in range(6)]
    request = {"prompt": "What happens?", "video": frames, "video_fps": 3}
    result = omni.generate(request, seed=2, params=SHORT)
    text = stock.tokenizer.decode(
        stock.inputs("<|vision_bos|><|VIDEO|><|vision_eos|>What happens?", padding=0)["input_ids"][
            0
        ]
    )
    processor = Qwen2_5OmniProcessor.from_pretrained(folder)
    inputs = dict(processor(text=text, videos=[frames], fps=3.0, return_tensors="pt"))
    inputs["thinker_pixel_values_videos"] = inputs.pop("pixel_values_videos")
    for name in ("input_ids", "attention_mask"):
        inputs[name] = torch.nn.functional.pad(inputs[name], (1, 0))
    torch.manual_seed(2)
    tokens, wave = stock.model.generate(**inputs, **SHORT_IN_STOCK)
    assert result["thinker"].token_ids == tokens[0, inputs["input_ids"].shape[1] :].tolist()
    np.testing.assert_array_equal(result["token2wav"].audio.samples, wave.numpy())


def test_a_sound_that_is_not_finite_is_an_error(omni):
    def overflow(module, args, output):
        return output * torch.nan if "BigVGAN" in type(module).__name__ else None

    hook = torch.nn.modules.module.register_module_forward_hook(overflow)
    with hook, pytest.raises(StageError, match="NonFiniteOutput: the sound"):
        omni.generate("Hi", seed=0, params=SHORT)


def test_an_answer_of_one_token_is_spoken_though_generate_cannot(omni):
    result = omni.generate("Hi", seed=0, params=params(thinker={"max_tokens": 1}))
    assert len(result["thinker"].token_ids) == 1
    assert len(result["token2wav"].audio.samples) > 0


def test_text_streams_and_so_does_the_progress_of_the_wave(omni):
    with omni.stream("Hello there", seed=0, params=SHORT) as stream:
        *events, result = stream
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(deltas) > 1 and "".join(deltas) == result["thinker"].text
    steps = [(event.step, event.total) for event in events if isinstance(event, Progress)]
    assert steps == [(step, 9) for step in range(1, 10)]
    thoughts = torch.cat([event.value["states"] for event in events if isinstance(event, Chunk)])
    assert len(thoughts) == result["thinker"].usage.total_tokens + 2
    assert result["thinker"].thoughts == []  # they are not sent twice
    assert result.warnings == ["stage 'talker': the speech was cut at max_tokens (24 codes)"]


def test_the_talker_speaks_while_the_thinker_is_still_writing(omni):
    lengths = params(thinker={"max_tokens": 1024})
    result = omni.generate("Hi", seed=0, params=lengths, outputs=["token2wav"])
    assert list(result.stats) == ["talker", "token2wav"]  # the thinker was stopped, unfinished
    whole = omni.generate("Hi", seed=0, params=params(thinker={"max_tokens": 40}))
    assert result["token2wav"].audio == whole["token2wav"].audio


def test_text_alone_runs_only_the_thinker(omni, stock):
    result = omni.generate("Hi", params={"thinker": SHORT["thinker"]}, outputs=["thinker"])
    inputs = stock.inputs("Hi")
    tokens = stock.model.generate(**inputs, generation_mode="text", thinker_max_new_tokens=12)
    assert result["thinker"].token_ids == tokens[0, inputs["input_ids"].shape[1] :].tolist()
    assert list(result.stats) == ["thinker"] and result["thinker"].thoughts == []


@pytest.mark.parametrize("kind", [TextDelta, Progress])
def test_an_abort_frees_every_stage_midway(omni, stock, kind):
    endless = params(token2wav={"num_steps": 1000})
    endless["thinker"] = {"max_tokens": 1024 if kind is TextDelta else 2}
    with omni.stream("Hi", seed=0, params=endless) as stream:
        next(event for event in stream if isinstance(event, kind))
    assert [omni.rpc(stage, "jobs") for stage in SHORT] == [[0]] * 3
    stock.check(omni.generate("Hi", seed=0, params=SHORT), {"prompt": "Hi"}, 0)


def test_each_stage_holds_only_its_own_weights(omni, stock):
    for name in SHORT:
        ((rank,),) = (replica.ranks for replica in omni.health()[name])
        own = getattr(stock.model, name).parameters()
        assert rank.weight_bytes == sum(weight.nbytes for weight in own)


def test_the_text_ends_with_a_warning_at_the_models_limit(omni):
    room = tiny_omni.CONTEXT - omni.generate("x", params=SHORT)["thinker"].usage.prompt_tokens
    result = omni.generate("x" * (room - 2), outputs=["thinker"])
    assert result["thinker"].usage.total_tokens == tiny_omni.CONTEXT
    assert "cut at the model's limit" in result.warnings[0]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({}, "missing 'prompt'"),
        ({"prompt": ""}, "the request is empty"),
        ({"prompt": "a", "speaker": "Bob"}, "'Bob' is not one of Chelsie, Ethan"),
        ({"video": "clip.mp4"}, "video: (expected a list of PIL|.* pip install torchvision)"),
        ({"prompt": "a", "video_fps": 2}, "no effect without `video`"),
        ({"prompt": "a <|IMAGE|>"}, "stands for the model's image input"),
        ({"prompt": "a" * 3000}, "tokens, and the model reads 2048"),
        ({"prompt": "a" * 10**6}, "characters, and the model reads 2048"),
        ({"audio": "clip.wav"}, "audio: expected an omnistage.Audio .* got str"),
        ({"audio": Audio(np.zeros(5 * 16_000), 16_000)}, "5.0 s, and the model hears 4 s"),
        ({"audio": Audio(np.zeros(0), 16_000)}, "it has no samples"),
        ({"audio": Audio(np.zeros(99), 16_000)}, "the least is 0.05"),
        ({"audio": Audio(np.full(8_000, np.nan), 16_000)}, "NaN"),
        ({"image": "picture.png"}, "images: expected a list of PIL images"),
        ({"images": Image.new("RGB", (1, 900))}, "aspect ratio"),
        ({"messages": [{"role": "user"}]}, "each needs a `content`, and the `role`"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "text, image or audio"),
        ({"messages": [{"role": "user", "content": "a"}], "prompt": "a"}, "cannot go with"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(omni, request_, message):
    with pytest.raises(InvalidRequest, match=message):
        omni.generate(request_)


def test_the_later_stages_run_alone_and_check_what_they_are_given(folder, stock):
    stages = config(folder, talker={"inputs": None}, token2wav={"inputs": None}).data["stages"]
    with SyncOrchestrator({"stages": {"wave": stages["token2wav"]}}) as omni:
        audio = omni.generate({"codes": [5, 6, 7], "seed": 8})["wave"].audio
        assert len(omni.generate({"codes": [], "seed": 8})["wave"].audio.samples) == 0
        for request, message in [
            ({"codes": [9000], "seed": 0}, "over the highest code"),
            ({"codes": [1] * 20_000, "seed": 0}, "it takes 16384"),
            ({"codes": [1]}, "missing 'random_state' or 'seed'"),
            ({"codes": [1], "random_state": b"?"}, "random_state: expected"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                omni.generate(request)
    voice = stock.model.speaker_map["Chelsie"]
    torch.manual_seed(8)
    wave = stock.model.token2wav(torch.tensor([[5, 6, 7]]), voice["cond"], voice["ref_mel"])
    np.testing.assert_array_equal(audio.samples, wave.detach().numpy())
    with SyncOrchestrator({"stages": {"talker": stages["talker"]}}) as omni:
        for thoughts in ("words", [], [{"states": torch.zeros(9, 7)}]):
            with pytest.raises(InvalidRequest, match="a thinker of the same model"):
                omni.generate({"thoughts": thoughts})


@pytest.mark.parametrize(
    ("stage", "option", "value"),
    [
        ("thinker", "lora_path", "someone/adapter"),
        ("talker", "max_cpu_loras", 2),
        ("talker", "quantization", "int3"),
        ("token2wav", "dtype", "bfloat16"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(stage, option, value):
    with pytest.raises(ConfigError, match=f"stages.{stage}.{option}"):
        load_config(config("Qwen/Qwen2.5-Omni-7B", **{stage: {option: value}}))


def test_a_checkpoint_that_lacks_a_part_or_is_of_another_model_is_refused(folder, tmp_path):
    def check(message):
        talker = config(tmp_path, talker={"inputs": None}).data["stages"]["talker"]
        with pytest.raises(ConfigError, match=message), SyncOrchestrator({"stages": {"t": talker}}):
            pass

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*.safetensors"):
        save_file({k: v for k, v in load_file(file).items() if "codec_head" not in k}, file)
    check("lacks 1 of the talker's weights")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    check("is a llama model, not Qwen2.5-Omni")


def test_it_runs_in_bfloat16_with_the_wave_in_float32(folder):
    half = {"dtype": "bfloat16"}
    with SyncOrchestrator(config(folder, thinker=half, talker=half)) as omni:
        result = omni.generate(REQUESTS["all"], seed=0, params=SHORT)
    codes = result["talker"].codes  # where it stops depends on how the CPU rounds bfloat16
    assert codes and len(result["token2wav"].audio.samples) == pytest.approx(len(codes) * 20, abs=4)


def test_checking_the_config_loads_no_model_library():
    script = (
        "import sys, omnistage; omnistage.Orchestrator('qwen_omni');"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.system
def test_three_processes_equal_generate_also_when_one_is_killed_midway(folder, stock):
    request = REQUESTS["all"]
    longer = params(thinker={"max_tokens": 200}, talker={"max_tokens": 220})
    lengths = {"thinker_max_new_tokens": 200, "talker_max_new_tokens": 220}
    with SyncOrchestrator(config(folder, inline=False)) as omni:
        assert len({os.getpid(), *(pids(omni, stage)[0] for stage in SHORT)}) == 4
        large = request | {"prompt": "Many words. " * 120}  # its thoughts take shared memory
        stock.check(omni.generate(large, seed=7, params=longer), large, 7, **lengths)
        for stage in ("thinker", "talker"):
            with omni.stream(request, seed=7, params=longer) as stream:
                next(event for event in stream if isinstance(event, TextDelta))
                os.kill(pids(omni, stage)[0], signal.SIGKILL)
                *_, result = stream
            stock.check(result, request, 7, **lengths)


@pytest.mark.system
def test_the_command_line_writes_the_text_and_a_wav_file(folder, stock, tmp_path):
    settings = [f"--set={stage}.model={folder}" for stage in SHORT]
    settings += [f"--set={stage}.defaults={json.dumps(own)}" for stage, own in SHORT.items()]
    command = [sys.executable, "-m", "omnistage", "run", "qwen_omni", "Hello there", "--seed=1"]
    subprocess.run([*command, "--out=out", *settings], cwd=tmp_path, check=True)
    record = json.loads((tmp_path / "out/manifest.jsonl").read_text())
    torch.manual_seed(record["seed"])
    tokens, wave = stock.model.generate(**stock.inputs("Hello there"), **SHORT_IN_STOCK)
    assert stock.tokenizer.decode(tokens[0], skip_special_tokens=True).endswith(
        "assistant\n" + record["stages"]["thinker"]["text"]
    )
    saved = Audio.read(tmp_path / "out" / record["stages"]["token2wav"]["audio"])
    np.testing.assert_allclose(saved.samples, wave.numpy(), atol=1e-4)
