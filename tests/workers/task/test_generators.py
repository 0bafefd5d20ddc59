"""Models that generate speech, music, transcripts and pictures, served from their folders."""

import json
import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto, processing_auto

from omnistage import Audio, ConfigError, InvalidRequest, Request
from omnistage.orchestrator.config.loading import read_source
from omnistage.stages.types.task import GENERATORS, task_of
from omnistage.workers.task.loading import inferred_task, load_pipeline
from tests.stage_configs import tiny_omni
from tests.support import together
from tests.support.generators import FAMILIES, assert_output, cases, omni, saved
from tests.support.generators.parts import clip, loaded, picture, samples, turn
from tests.support.generators.speech import CHAT
from tests.support.task import SPEECH, inline

CLONING = [name for name, family in FAMILIES.items() if family.clone_request]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    parent = tmp_path_factory.mktemp("generators")
    return lambda name: saved(name, parent)


@contextmanager
def asking(model):
    """Start a stage, and yield a function from one request's values to its result."""
    with inline(model) as stage:
        yield lambda inputs, **params: stage.generate(inputs, params={"t": params | {"seed": 5}})


def assert_refused(ask, reason, inputs, **params):
    with pytest.raises(InvalidRequest, match=reason):
        ask(inputs, **params)


def test_the_table_of_generators_agrees_with_transformers():
    kinds = {task: set(names.split()) for task, names in GENERATORS.items()}
    speaking = {*modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES, "dia"}
    assert kinds["text-to-audio"] <= speaking
    assert kinds["any-to-any"] <= {*modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}
    for kind in kinds[SPEECH] - {"moonshine", "moonshine_streaming", "speech_to_text"}:
        processor = getattr(hf, processing_auto.PROCESSOR_MAPPING_NAMES[kind])
        assert hasattr(processor, "apply_transcription_request")
    for kind, name in modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.items():
        config = {"model_type": kind, "architectures": [name]}
        assert inferred_task(config) in ("text-to-audio", "any-to-any")
    aligner = {"model_type": "qwen3_asr", "architectures": ["Qwen3ASRForTokenClassification"]}
    assert task_of(aligner) != SPEECH
    assert task_of({"model_type": "qwen2_audio"}) is None


@pytest.mark.parametrize("name", ["vibevoice", "pocket_tts", "janus"])
def test_a_model_in_a_subfolder_equals_stock(folder, name):
    family, model = FAMILIES[name], folder(name)
    inputs, params = family.request(0)
    with inline(os.path.dirname(model), load_kwargs={"subfolder": name}) as stage:
        result = stage.generate(inputs, params={"t": params | {"seed": 0}})
    assert_output(result["t"], family.stock(model, 0, 0))


@pytest.mark.system
@pytest.mark.parametrize("name", cases())
def test_a_folder_alone_is_a_task_stage_that_equals_stock(folder, name):
    family, model = FAMILIES[name], folder(name)
    assert read_source(model).data["stages"]["model"]["type"] == "task"
    kinds = [(family.request, family.stock, i) for i in (0, 3)]
    kinds += [(family.clone_request, family.clone_stock, i) for i in (0, 1) if name in CLONING]
    given = [(*request(i), i) for request, _, i in kinds]
    requests = [Request(inputs, params={"t": params | {"seed": i}}) for inputs, params, i in given]
    with inline(model) as stage:
        results = together(stage, requests)
    for result, (_, stock, i) in zip(results, kinds, strict=True):
        assert_output(result["t"], stock(model, i, i))
        assert not result.warnings
    if name in CLONING:  # The reference changes the voice, and is not repeated.
        plain, cloned = (results[at]["t"].audio.samples for at in (0, 2))
        assert plain.shape == cloned.shape
        assert not np.allclose(plain, cloned, atol=1e-3)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("csm", {"depth_decoder_temperature": 3.0}),
        ("dia", {"guidance_scale": 1.0}),
        ("vibevoice", {"num_diffusion_steps": 5}),
    ],
)
def test_a_setting_of_one_request_does_not_reach_those_beside_it(folder, name, setting):
    family, model = FAMILIES[name], folder(name)
    inputs, params = family.request(0)
    requests = [Request(inputs, params={"t": params | {"seed": 5} | s}) for s in ({}, setting, {})]
    with inline(model) as stage:
        first, changed, last = (result["t"] for result in together(stage, requests))
    for output in (first, last):
        assert_output(output, family.stock(model, 0, 5))
    assert not np.allclose(first.audio.samples, changed.audio.samples, atol=1e-4)


def test_csm_takes_settings_in_any_form_and_refuses_what_it_cannot_use(folder):
    model, text, reference = folder("csm"), {"text": "Hello."}, clip(0, 16_000)
    settings = {"max_new_tokens": 3, "depth_decoder_temperature": 2.0}
    stock = hf.pipeline("text-to-audio", model)
    torch.manual_seed(5)
    wanted = {"audio": stock("[1]Hello.", generate_kwargs=dict(settings))["audio"]}
    with asking(model) as ask:
        for form in (settings, {"generate_kwargs": settings}, {"forward_params": settings}):
            assert_output(ask(text, voice=1, **form)["t"], wanted)
        assert_output(ask("[1]Hello.", **settings)["t"], wanted)
        assert_refused(ask, "temprature", text, temprature=1)
        assert_refused(ask, "unknown voice", text, voice="Ethan")
        assert_refused(ask, "ref_text: .* needs it", text | {"ref_audio": reference})
        assert_refused(ask, "ref_audio: .* needs it", text | {"ref_text": "Hi."})
        assert_refused(ask, "stands for the model's audio", {"text": "<|AUDIO|>"})
        assert_refused(ask, "empty", {"text": " "})
        cloning = text | {"ref_text": "Hi."}
        assert_refused(ask, "expected an omnistage.Audio", cloning | {"ref_audio": "voice.wav"})
        assert_refused(ask, "0.1 to 30 s", cloning | {"ref_audio": Audio(np.zeros(31_000), 1000)})


def test_bark_opens_only_its_own_presets_and_warns_of_speech_that_is_cut(folder, tmp_path):
    np.savez(tmp_path / "voice.npz", semantic_prompt=np.zeros(3))
    with asking(folder("bark")) as ask:
        assert_refused(ask, "unknown voice", "Hi.", voice=str(tmp_path / "voice.npz"))
        assert_refused(ask, "ref_audio", {"text": "Hi.", "ref_audio": clip(0, 16_000)})
        assert_refused(ask, "reads 256", "a " * 300)
        assert "semantic_max_new_tokens" in str(ask("Hi.").warnings)
        assert not ask("Hi.", max_new_tokens=4).warnings


def test_pocket_tts_speaks_in_a_voice_that_it_ships(folder):
    processor, model = loaded(folder("pocket_tts"))
    stored = load_file(f"{folder('pocket_tts')}/voices/alba.safetensors")
    layers = [(stored[f"layers.{i}.keys"], stored[f"layers.{i}.values"]) for i in range(2)]
    inputs = processor.apply_chat_template(
        [turn("user", "Hi.")], add_generation_prompt=True, **CHAT
    )
    torch.manual_seed(5)
    (latents,) = model.generate(**inputs, cache=hf.DynamicCache(layers, config=model.config))
    with asking(folder("pocket_tts")) as ask:
        assert_output(ask("Hi.", voice="alba")["t"], samples(processor.decode(latents)))
        cloning = {"text": "Hi.", "ref_audio": clip(0, 16_000)}
        assert_refused(ask, "cannot go with", cloning, voice="alba")
        assert_refused(ask, "ref_text", cloning | {"ref_text": "It reads none."})


@pytest.mark.system
@pytest.mark.parametrize("name", ["csm", "dia", "vibevoice"])
def test_speech_that_ends_at_the_checkpoints_limit_has_a_warning(tmp_path, name):
    model = saved(name, tmp_path)
    config = json.loads((file := tmp_path / name / "generation_config.json").read_text())
    limit = {"max_length": 20} if name == "dia" else {"max_new_tokens": 6}
    file.write_text(json.dumps(config | limit))
    with asking(model) as ask:
        assert "cut the speech short" in str(ask("Hello.").warnings)


def test_janus_answers_about_a_picture_in_words(folder):
    processor, model = loaded(folder("janus"), "AutoModelForImageTextToText")
    content = [{"type": "image", "image": picture(0)}, {"type": "text", "text": "What is it?"}]
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **CHAT)
    tokens = model.generate(**inputs, max_new_tokens=6)[0, -6:]
    with asking(folder("janus")) as ask:
        for given in ({"prompt": "What is it?", "image": picture(0)}, {"messages": messages}):
            output = ask(given, max_tokens=6)["t"]
            assert_output(output, {"text": processor.decode(tokens)})
            assert (output.images, output.finish_reason) == (None, "length")
        assert_refused(ask, "from text alone", {"messages": messages}, generation_mode="image")
        assert_refused(ask, "fixed number of tokens", "A cat.", max_new_tokens=3)
        assert_refused(ask, "expected text or image", "A cat.", generation_mode="audio")
        for part in ({"type": "image", "url": "a.png"}, {"type": "image", "image": "a.png"}):
            assert_refused(ask, "PIL image", {"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.system
def test_qwen2_5_omni_is_one_task_stage_too(tmp_path):
    model, sound = str(tiny_omni.build(tmp_path)), clip(1, 16_000)
    params = {"thinker_max_new_tokens": 6, "talker_max_new_tokens": 10, "token2wav_num_steps": 2}
    content = [{"type": "audio", "audio": sound.mono(16_000)}, {"type": "text", "text": "Well?"}]
    messages = [turn("system", tiny_omni.SYSTEM), {"role": "user", "content": content}]
    wanted = omni.answer(model, messages, 5, speaker="Ethan", **params)
    with asking(model) as ask:
        assert_output(ask({"text": "Well?", "audio": sound}, voice="ethan", **params)["t"], wanted)
        assert ask("Well?", generation_mode="text", max_tokens=2)["t"].audio is None
        assert_refused(ask, "hears 4 s", {"audio": clip(0, 16_000, 5)})
        assert_refused(ask, "unknown voice", "Well?", speaker="Nobody")
        assert_refused(ask, "the request is empty", {})


def test_a_processor_that_lacks_a_package_names_it(folder, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("the tokenizer requires\nthe torchaudio library")

    model = folder("csm")
    monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", lacking)
    with pytest.raises(ConfigError, match="requires the torchaudio library"):
        load_pipeline("text-to-audio", model, {}, device="cpu", dtype=None)
