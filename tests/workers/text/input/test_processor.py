"""Sound and video in a prompt. Expected tokens come from stock `generate`."""

import base64
import json

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.video_utils import load_video

from omnistage import Audio, ConfigError, InvalidRequest
from omnistage.transport.values.media import mp4
from tests.support import hearing, together
from tests.support.hearing import Stock, film, picture, sound, user
from tests.support.server import embedded, url_of
from tests.support.text import SMALL_VOCAB, answers, save_tiny, serve
from tests.support.text_tensors import of

SYSTEM, MEDIA = pytest.mark.system, pytest.mark.media
MAKERS = {
    "audio": lambda seed: sound(seed, 1 + 0.7 * seed),
    "image": lambda seed: picture(seed, (48 + 60 * seed, 40)),
    "video": lambda seed: film(seed, 8 + 4 * seed, (64 + 64 * seed, 64)),
}


def asking(inputs, **params):
    return of(inputs, max_tokens=10, repetition_penalty=1.5, **params)


def started(folder, **options):
    return serve(str(folder), device="cpu", inline=True, **options)


@pytest.mark.parametrize(
    ("family", "kinds", "mode"),
    [
        (hearing.qwen2_audio, "audio", "layers"),
        pytest.param(hearing.voxtral, "audio", "packed", marks=MEDIA),
        pytest.param(hearing.gemma4, "image audio video", "packed", marks=MEDIA),
        pytest.param(hearing.qwen2_5_vl, "image video", "packed", marks=MEDIA),
        pytest.param(hearing.qwen3_vl, "image video", "packed", marks=MEDIA),
        pytest.param(hearing.qwen3_vl, "image video", "layers", marks=MEDIA),
        pytest.param(hearing.qwen_omni, "image audio video", "layers", marks=MEDIA),
    ],
)
def test_each_kind_of_media_equals_generate_alone_and_mixed(
    family, kinds, mode, tmp_path, monkeypatch
):
    family(tmp_path)
    stock = Stock(tmp_path)
    if mode != "packed":
        monkeypatch.setattr(type(stock.model), "is_backend_compatible", lambda _: False)
    items = {kind: [MAKERS[kind](seed) for seed in range(2)] for kind in kinds.split()}
    chats = [user(item, "Well?") for pair in items.values() for item in pair]
    requests = [{"prompt": "Well?", kind: item} for kind, pair in items.items() for item in pair]
    chats += [user("Is", b, "like", a, "?") for a, b in items.values()]
    chats += [user(*(b for _, b in items.values()), "All?"), user("Only text")]
    requests += [{"messages": chat} for chat in chats[len(requests) :]]
    expected = [stock.greedy(chat) for chat in chats]
    assert all(expected[2 * at] != expected[2 * at + 1] for at in range(len(items)))
    with started(tmp_path, prefill_chunk=8) as omni:
        (health,) = omni.health()["w"]
        assert health.mode == mode and "cached" not in health.reason, health.reason
        results = together(omni, [*map(asking, requests)])
        assert [result["w"].token_ids for result in results] == expected
        assert results[0].stats["w"].largest_batch > 1
        assert [answers(omni, asking(each))[0].token_ids for each in requests] == expected


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    hearing.qwen2_audio(folder := tmp_path_factory.mktemp("qwen2_audio"))
    with started(folder) as omni:
        yield omni, Stock(folder), folder


def test_every_form_of_a_clip_gives_the_same_prompt(listener):
    omni, stock, _ = listener
    file = Audio(sound(1).samples, 22_050).wav()
    clip, url = Audio(Audio.read(file).mono(16_000), 16_000), url_of(file, "audio/wav")
    parts = [
        {"type": "audio", "audio": file},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode()}},
    ]
    requests = [{"audio": each} for each in (file, [clip], Audio.read(file), url)]
    requests += [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
    requests += [{"messages": [{"role": "user", "content": [{"type": "audio"}]}], "audio": clip}]
    outputs = answers(omni, *map(asking, requests))
    assert [each.token_ids for each in outputs] == [stock.greedy(user(clip))] * len(requests)


def test_bad_sound_is_refused_and_no_path_is_opened(listener, tmp_path):
    omni, stock, _ = listener
    (path := tmp_path / "real.wav").write_bytes(sound(0).wav())
    by_url = [{"role": "user", "content": [{"type": "audio_url", "audio_url": path.as_uri()}]}]
    refusals = [
        ("audio: a clip has 4.01 s, and the model hears at most 4 s", {"audio": sound(0, 4.01)}),
        ("hears at most 4 s", {"audio": [sound(0), sound(0, 20)]}),
        ("audio: a clip has 0.01 s", {"audio": sound(0, 0.01)}),
        ("audio: the audio has NaN", {"audio": Audio(np.full(8000, np.nan), 16_000)}),
        ("audio: it cannot be read as audio", {"audio": b"no sound"}),
        ("no other URL and no path", {"audio": str(path)}),
        ("no other URL and no path", {"messages": by_url}),
        ("audio: the model's processor refused", {"prompt": "<|AUDIO|>", "audio": sound(0)}),
        ("audio: cannot go with a `prompt` of token ids", {"prompt": [5], "audio": sound(0)}),
        ("takes no video", {"prompt": "Hi", "video": film(0)}),
        ("video_fps: the request has no video", {"prompt": "Hi", "video_fps": 3}),
    ]
    for told, inputs in refusals:
        (refusal,) = answers(omni, of(inputs))
        assert isinstance(refusal, InvalidRequest) and told in str(refusal), refusal
    (longest,) = answers(omni, asking({"audio": sound(0, 4)}))
    assert longest.token_ids == stock.greedy(user(sound(0, 4)))


def test_a_text_model_refuses_sound_video_and_an_encoder_cache(tmp_path):
    model = save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB)
    with started(model) as omni:
        for name, value in ("audio", sound(0)), ("video", film(0)):
            with pytest.raises(InvalidRequest, match=f"{name}: Qwen3ForCausalLM reads only text"):
                omni.generate({"prompt": "Hi", name: value})
    with pytest.raises(ConfigError, match="encoder_cache_memory: has no effect"):
        started(model, encoder_cache_memory="1MB").start()


@MEDIA
def test_voxtral_hears_all_of_a_long_clip_in_a_conversation(tmp_path):
    hearing.voxtral(tmp_path)
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Birds"}]}
    history = [*user(sound(0, 33), "What is it?"), answer]
    with started(tmp_path) as omni:
        output, chosen, formed = answers(
            omni,
            asking({"history": history, "prompt": "And this?", "audio": sound(1)}),
            of({"audio": sound(1)}, choices=["yes", "no"]),
            of({"audio": sound(1)}, regex="[0-9]{3}"),
        )
    assert output.token_ids == Stock(tmp_path).greedy(history + user(sound(1), "And this?"))
    assert chosen.text in ("yes", "no")
    assert isinstance(formed, InvalidRequest) and "tokenizer is unsupported" in str(formed)


@SYSTEM
def test_voxtral_says_to_install_mistral_common(tmp_path, monkeypatch):
    hearing.voxtral(tmp_path)
    monkeypatch.setattr(hf.utils, "is_mistral_common_available", lambda: False)
    with started(tmp_path) as omni, pytest.raises(InvalidRequest, match="recent mistral-common"):
        omni.generate({"audio": sound(0)})


@SYSTEM
def test_a_beam_search_hears_too(listener):
    _, stock, folder = listener
    with started(folder, generation_config={"num_beams": 3}) as omni:
        (output,) = answers(omni, asking({"audio": sound(2)}))
    assert output.token_ids == stock.greedy(user(sound(2)), {"num_beams": 3})


@SYSTEM
@pytest.mark.skipif(hf.utils.is_torchvision_available(), reason="it is about torchvision's absence")
def test_without_torchvision_an_omni_checkpoint_takes_all_but_video(tmp_path):
    hearing.qwen_omni(tmp_path)
    with started(tmp_path) as omni:
        (health,) = omni.health()["w"]
        *outputs, refusal = answers(
            omni,
            *(asking({"prompt": "Hi", "audio": sound(n), "image": picture(n)}) for n in range(2)),
            asking({"prompt": "Hi", "video": film(0)}),
        )
    assert "pip install torchvision" in health.reason
    assert outputs[0].token_ids != outputs[1].token_ids
    assert isinstance(refusal, InvalidRequest) and "pip install torchvision" in str(refusal)


def decoded(file):
    return load_video(str(file), backend="pyav")


@MEDIA
@pytest.mark.parametrize("family", [hearing.qwen2_5_vl, hearing.qwen3_vl])
def test_a_video_file_is_sampled_and_keeps_its_time(family, tmp_path):
    family(tmp_path)
    stock, frames = Stock(tmp_path), film(0, 31)
    (tmp_path / "a.mp4").write_bytes(file := mp4(frames, 10))
    whole, metadata = decoded(tmp_path / "a.mp4")
    settings = {"video_metadata": [metadata]}
    if family is hearing.qwen2_5_vl:  # Stock would read every frame.
        metadata.frames_indices = [0, 6, 12, 18, 24, 30]
        whole = whole[metadata.frames_indices]
    expected = stock.greedy(user([*whole], "Well?"), **settings)
    slow = stock.greedy(user(frames, "Well?"), video_metadata=[{"total_num_frames": 31, "fps": 5}])
    assert slow != stock.greedy(user(frames, "Well?"))
    part = {"type": "video_url", "video_url": {"url": url_of(file, "video/mp4")}}
    chat = [{"role": "user", "content": [part, {"type": "text", "text": "Well?"}]}]
    floats = np.stack(frames) / 255
    forms = frames, [frames], floats, torch.tensor(floats).permute(0, 3, 1, 2)[None]
    with started(tmp_path) as omni:
        outputs = answers(
            omni,
            asking({"prompt": "Well?", "video": file}),
            asking({"messages": chat}),
            *(asking({"prompt": "Well?", "video": form}, video_fps=5) for form in forms),
        )
        assert [each.token_ids for each in outputs] == [expected] * 2 + [slow] * len(forms)
        for told, inputs in [
            ("video: it cannot be read as video", {"video": b"no video"}),
            ("video: it has no video track", {"video": sound(0).wav()}),
            ("no other URL and no path", {"video": str(tmp_path / "a.mp4")}),
            ("a file states its own rate", {"video": file, "video_fps": 2}),
            ("its frames differ in size", {"video": [picture(0), picture(0, (9, 9))]}),
        ]:
            with pytest.raises(InvalidRequest, match=told):
                omni.generate({"prompt": "Hi", **inputs})


@SYSTEM
def test_an_openai_client_sends_sound_in_any_turn(listener):
    _, stock, folder = listener
    files = [sound(seed).wav() for seed in range(2)]
    data = {"data": base64.b64encode(files[0]).decode(), "format": "wav"}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Birds"}]}
    second = {"type": "audio_url", "audio_url": {"url": url_of(files[1], "audio/wav")}}
    messages = [
        {"role": "user", "content": [{"type": "input_audio", "input_audio": data}]},
        answer,
        {"role": "user", "content": [{"type": "text", "text": "And"}, second]},
    ]
    chat = [*user(Audio.read(files[0])), answer, *user("And", Audio.read(files[1]))]
    tokens = stock.greedy(chat, {"repetition_penalty": 1.0})
    stage = {"type": "text", "model": str(folder), "device": "cpu", "inline": True}
    with embedded({"stages": {"w": stage}}) as server:
        reply = server.openai.chat.completions.create(
            model="pipeline", messages=messages, max_tokens=10
        )
    expected = stock.processor.decode(tokens, skip_special_tokens=True)
    assert reply.choices[0].message.content == expected


@MEDIA
def test_a_folder_alone_runs_on_sound_and_video_files(tmp_path, cli):
    hearing.gemma4(folder := tmp_path / "gemma4")
    (tmp_path / "a.wav").write_bytes(clip := sound(0).wav())
    (tmp_path / "a.mp4").write_bytes(mp4(film(0, 4), 2, audio=sound(1).samples, sample_rate=16_000))
    frames, metadata = decoded(tmp_path / "a.mp4")
    chat = user([*frames], Audio.read(clip), "Well?")
    expected = Stock(folder).greedy(chat, {"repetition_penalty": 1.0}, video_metadata=[metadata])
    files = "--file=audio=a.wav", "--file=video=a.mp4"
    cli("run", str(folder), "Well?", *files, "--set=model.defaults.max_tokens=10", "--out=o")
    record = json.loads((tmp_path / "o/manifest.jsonl").read_text())
    assert record["stages"]["model"]["token_ids"] == expected


@MEDIA
def test_an_openai_client_sends_a_video(tmp_path):
    hearing.qwen3_vl(tmp_path)
    (tmp_path / "a.mp4").write_bytes(file := mp4(film(0, 31), 10))
    stock, (frames, metadata) = Stock(tmp_path), decoded(tmp_path / "a.mp4")
    tokens = stock.greedy(user([*frames]), {"repetition_penalty": 1.0}, video_metadata=[metadata])
    part = {"type": "video_url", "video_url": {"url": url_of(file, "video/mp4")}}
    with embedded(
        {"stages": {"w": {"type": "text", "model": tmp_path, "device": "cpu"}}}
    ) as server:
        reply = server.openai.chat.completions.create(
            model="pipeline", messages=[{"role": "user", "content": [part]}], max_tokens=10
        )
    expected = stock.processor.decode(tokens, skip_special_tokens=True)
    assert reply.choices[0].message.content == expected
