"""Encoder-decoder and vision-language models. Expected tokens come from stock `generate`."""

import base64
import io

import pytest
import torch
import transformers as hf
from PIL import Image

from omnistage import ConfigError, InvalidRequest, TextDelta
from tests.support import together
from tests.support.hearing import picture, user
from tests.support.multimodal import (
    IDS,
    TOWER,
    Seeing,
    gemma3,
    llava,
    saved,
    template,
    tokenizer_with,
)
from tests.support.text import (
    PROMPTS,
    SMALL_VOCAB,
    answers,
    crash_at,
    save_tiny,
    serve,
    streamed,
    tokenizer_folder,
)
from tests.support.text_tensors import close, of

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "forced_eos_token_id": None}
PAIRS = {
    "T5": hf.T5Config(**T5, tie_word_embeddings=False),
    "Bart": hf.BartConfig(**BART),
    "ForcingBart": hf.BartConfig(**BART),
}


def check_abort(omni, doomed, other, expected):
    endless = {"w": {"max_tokens": 900, "ignore_eos": True}}
    with omni.stream(doomed.inputs, params=endless, request_id="doomed") as events:
        next(events)
        with omni.stream(other.inputs, params=other.params) as others:
            first = next(others)
            assert omni.abort("doomed")
            *rest, result = others
    assert result["w"].token_ids == expected and omni.rpc("w", "jobs") == [0]
    assert "".join(e.text for e in (first, *rest) if isinstance(e, TextDelta)) == result["w"].text


def check_crash(omni, request, expected, monkeypatch):
    picks = crash_at(monkeypatch, step=4)
    deltas, output = streamed(omni, request)
    assert (output.token_ids, "".join(deltas)) == (expected, output.text)
    assert len(picks) == len(expected) + 1  # it went on from the three that were sent


@pytest.mark.parametrize(
    "name", ["T5", *(pytest.param(n, marks=pytest.mark.system) for n in ("Bart", "ForcingBart"))]
)
def test_an_encoder_decoder_equals_generate_batched_and_joining_late(name, tmp_path, monkeypatch):
    config = PAIRS[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_folder(SMALL_VOCAB))
    tokenizer.chat_template = None
    config.update(IDS | {"vocab_size": len(tokenizer), "decoder_start_token_id": 1})
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.forced_bos_token_id = 0 if name == "ForcingBart" else None
    model = saved(model, tmp_path, tokenizer)

    counts, penalty = [20, 7, 12, 20, 3], {"repetition_penalty": 1.5}
    sources = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    expected = [
        model.generate(source, max_new_tokens=count, **penalty)[0, 1:].tolist()
        for source, count in zip(sources, counts, strict=True)
    ]
    assert len({tuple(tokens[:3]) for tokens in expected}) > 2
    requests = [of(p, max_tokens=n, **penalty) for p, n in zip(PROMPTS, counts, strict=True)]
    with serve(str(tmp_path), device="cpu", inline=True, max_batch_size=4) as omni:
        (health,) = omni.health()["w"]
        assert health.mode == "layers" and "encoder-decoder" in health.reason
        results = together(omni, requests)  # the fifth joins when the second leaves
        assert [result["w"].token_ids for result in results] == expected
        assert [r["w"].usage.prompt_tokens for r in results] == [s.shape[1] for s in sources]
        assert results[0].stats["w"].largest_batch == 4 and results[4].stats["w"].largest_batch > 1
        check_abort(omni, requests[3], requests[0], expected[0])
        check_crash(omni, requests[1], expected[1], monkeypatch)

        sampled = [of("Hi", seed, max_tokens=6, temperature=9) for seed in (1, 2)]
        embeds = model.get_input_embeddings()(sources[1]).detach()
        *drawn, embedded, encoded, chosen, formed = answers(
            omni,
            *sampled,
            of({"prompt_embeds": embeds}, max_tokens=7, **penalty),
            of(PROMPTS[1], max_tokens=0, hidden_states=[-1]),
            of("Hi", choices=["the long way round", "a short cut"]),
            of("Hi", regex="[0-9]{5}"),
        )
        assert drawn[0].token_ids != drawn[1].token_ids == answers(omni, sampled[1])[0].token_ids
    assert embedded.token_ids == expected[1]
    close(encoded.hidden_states[0], model.get_encoder()(sources[1]).last_hidden_state)
    assert chosen.text in ("the long way round", "a short cut") and formed.text.isdecimal()


@pytest.mark.system
def test_flan_t5_translates_as_generate_does():
    name = "google/flan-t5-small"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    prompts = [f"Translate to German: {text}" for text in ("The house is old.", *PROMPTS[:2])]
    made = [model.generate(**tokenizer(p, return_tensors="pt"), max_new_tokens=24) for p in prompts]
    with serve(name, device="cpu", inline=True) as omni:
        results = together(omni, [of(prompt, max_tokens=24) for prompt in prompts])
        (long,) = answers(omni, of("word " * 5000))
    assert [r["w"].token_ids for r in results] == [row[0, 1:].tolist() for row in made]
    texts = [tokenizer.decode(row[0], skip_special_tokens=True) for row in made]
    assert [r["w"].text for r in results] == texts and "Haus" in texts[0]
    assert results[0].stats["w"].largest_batch == 3
    assert isinstance(long, InvalidRequest) and "max_model_len is 4096" in str(long)


def idefics3():
    tokenizer, text = tokenizer_with(image_token="<image>")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    pixels = hf.Idefics3ImageProcessorPil(**sizes)
    processor = hf.Idefics3Processor(pixels, tokenizer, 4, template("<image>"))
    return processor, hf.Idefics3Config(
        text_config=text, vision_config=TOWER, image_token_id=processor.image_token_id
    )


class Qwen2VLStills(hf.Qwen2VLProcessor):
    """The stock one has a video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        self.image_token, self.image_token_id = tokenizer.image_token, tokenizer.image_token_id
        hf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2_vl():
    """An image's tokens have positions in three dimensions, and take fewer than their number."""
    tokenizer, text = tokenizer_with(image_token="<image>")
    pixels = hf.Qwen2VLImageProcessorPil(min_pixels=84 * 84, max_pixels=140 * 140)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    return Qwen2VLStills(pixels, tokenizer, template("<image>")), hf.Qwen2VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        image_token_id=tokenizer.image_token_id,
    )


def seeing(inputs, **params):
    return of(inputs, max_tokens=10, repetition_penalty=1.5, **params)


@pytest.mark.parametrize(
    ("family", "generation", "mode"),
    [
        (gemma3, {}, "packed"),
        pytest.param(llava, {}, "packed", marks=pytest.mark.system),
        pytest.param(qwen2_vl, {}, "packed", marks=pytest.mark.system),
        pytest.param(idefics3, {}, "packed", marks=pytest.mark.system),
        pytest.param(llava, {"no_repeat_ngram_size": 3}, "packed", marks=pytest.mark.system),
        pytest.param(qwen2_vl, {}, "layers", marks=pytest.mark.system),
    ],
)
def test_the_same_text_with_other_images_equals_generate(
    family, generation, mode, tmp_path, monkeypatch
):
    stock = Seeing.tiny(family, tmp_path, **generation)
    if family is qwen2_vl:
        monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", lambda *_, **__: stock.processor)
    if mode != "packed":  # Each request then needs its own copy of the model's position offset.
        monkeypatch.setattr(type(stock.model), "is_backend_compatible", lambda _: False)
    a, b = picture(0), picture(1)
    chats = [user(a, "What is it?"), user(b, "What is it?"), user("Is", b, "like", a, "?")]
    expected = [stock.greedy(chat) for chat in chats]
    assert expected[0] != expected[1]
    requests = [
        seeing({"prompt": "What is it?", "image": a}),
        seeing({"prompt": "What is it?", "images": [b]}),
        seeing({"messages": chats[2]}),
    ]
    with serve(str(tmp_path), device="cpu", inline=True) as omni:
        (health,) = omni.health()["w"]
        assert health.mode == mode and bool(health.reason) == (mode != "packed")
        results = together(omni, requests)
        assert [result["w"].token_ids for result in results] == expected
        assert results[0].stats["w"].largest_batch == 3
        assert [answers(omni, request)[0].token_ids for request in requests] == expected
        check_abort(omni, requests[0], requests[1], expected[1])
        sampled = [of(requests[0].inputs, seed, max_tokens=6, temperature=9) for seed in (1, 2)]
        drawn = answers(omni, *sampled)
        assert drawn[0].token_ids != drawn[1].token_ids == answers(omni, sampled[1])[0].token_ids
        check_crash(omni, requests[2], expected[2], monkeypatch)


@pytest.fixture(scope="module")
def looker(tmp_path_factory):
    stock = Seeing.tiny(llava, folder := tmp_path_factory.mktemp("llava"))
    with serve(str(folder), device="cpu", inline=True) as omni:
        yield omni, stock


def test_every_form_of_a_part_gives_the_same_prompt(looker):
    omni, stock = looker
    picture(2).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def chat(part):
        return [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]

    inline, apart, text = answers(
        omni,
        seeing({"messages": chat({"type": "image_url", "image_url": {"url": url}})}),
        seeing({"messages": chat({"type": "image"}), "image": picture(2)}),
        seeing("No picture"),
    )
    assert inline.token_ids == apart.token_ids == stock.greedy(user("See", picture(2)))
    assert text.token_ids == stock.greedy(user("No picture"))


def test_a_transparent_picture_is_seen_on_white(looker):
    omni, stock = looker
    (output,) = answers(omni, seeing({"prompt": "See", "image": Image.new("RGBA", (32, 32))}))
    white, black = (stock.greedy(user(Image.new("RGB", (32, 32), c), "See")) for c in ("white", 0))
    assert output.token_ids == white != black


def test_an_images_hidden_states_and_cache_cross(looker):
    omni, stock = looker
    chat = user(picture(3), "Well?")
    wanted = {"max_tokens": 0, "hidden_states": [-1], "return_kv_cache": True}
    (read,) = answers(omni, of({"messages": chat}, **wanted))
    expected = stock.model(**stock.given(chat), output_hidden_states=True).hidden_states[-1]
    close(read.hidden_states[0], expected)
    assert answers(omni, seeing({"kv_cache": read.kv_cache}))[0].token_ids == stock.greedy(chat)


def test_no_path_is_opened_and_a_bad_image_is_refused(looker, tmp_path):
    picture(0).save(path := tmp_path / "real.png")

    def part(**fields):
        return {"messages": [{"role": "user", "content": [fields]}]}

    refusals = [
        ("no other URL and no path", {"prompt": "Hi", "image": str(path)}),
        ("no other URL and no path", part(type="image", path=path)),
        ("no other URL and no path", part(type="image_url", image_url={"url": path.as_uri()})),
        ("is none of PNG", part(type="image_url", image_url={"url": "data:image/png;base64,AA=="})),
        ("leave room for 1, not 0", part(type="image")),
        ("no part of the type 'file'", part(type="file")),
        ("audio: LlavaForConditionalGeneration takes no audio", {"audio": b""}),
        ("mapping with a `type`", part(text="Hi")),
        ("over the limit of 64", {"prompt": "Hi", "images": [picture(0)] * 65}),
        ("images: ", {"prompt": "<image> and <image>", "image": picture(0)}),
        ("images: ", {"prompt": "No place for it", "image": picture(0), "raw": True}),
    ]
    for told, inputs in refusals:
        (refusal,) = answers(looker[0], of(inputs))
        assert isinstance(refusal, InvalidRequest) and told in str(refusal), refusal


def test_a_text_model_takes_text_parts_and_refuses_images(tmp_path):
    model = save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB)
    with serve(model, device="cpu", inline=True) as omni:
        whole, parts, refusal = answers(
            omni,
            seeing("Hi there"),
            seeing({"messages": user("Hi", " there")}),
            seeing({"prompt": "Hi", "image": picture(0)}),
        )
    assert whole.token_ids == parts.token_ids
    assert isinstance(refusal, InvalidRequest) and "reads only text" in str(refusal)
    with pytest.raises(ConfigError, match="no vision-language class for 'qwen3'"):
        serve(model, inline=True, vision=True).start()


@pytest.mark.system
def test_a_model_whose_processor_is_absent_still_writes_and_says_so(tmp_path):
    Seeing.tiny(gemma3, tmp_path)
    (tmp_path / "processor_config.json").unlink()
    with serve(str(tmp_path), device="cpu", inline=True) as omni:
        (health,) = omni.health()["w"]
        assert health.mode == "packed" and "its processor did not load" in health.reason
        text, refusal = answers(
            omni, seeing("Hi", raw=True), seeing({"prompt": "Hi", "image": picture(0)})
        )
    assert len(text.token_ids) == 10 and "its processor did not load" in str(refusal)


@pytest.mark.system
def test_smolvlm_names_colours_as_generate_does(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)  # 1 tile, not 17
    stock = Seeing(saved(model, tmp_path, processor, noise=0), processor)
    question = "What color is the image?"
    chats = [user(Image.new("RGB", (64, 64), colour), question) for colour in ("red", "blue")]
    with serve(str(tmp_path), device="cpu", inline=True) as omni:
        results = together(omni, [of({"messages": chat}, max_tokens=10) for chat in chats])
    assert results[1]["w"].token_ids == stock.greedy(chats[1], penalty=1)
    assert "red" in results[0]["w"].text.lower() and "blue" in results[1]["w"].text.lower()
    assert results[0].stats["w"].largest_batch == 2
