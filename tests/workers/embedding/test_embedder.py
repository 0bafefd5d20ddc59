"""An embedding stage gives what sentence-transformers gives, however its requests are batched."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from omnistage import ConfigError, InvalidRequest, Request, SyncOrchestrator
from tests.support import embedding as models
from tests.support import together
from tests.support.embedding import MAX_LENGTH, assert_close, encode, pictures, stage, texts
from tests.support.task_models import words

MIXED = texts(3, 30, 1, 12, 31, 4, 38, 13)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def omni(model):
    with SyncOrchestrator(stage(model, max_batch_tokens=128)) as omni:
        yield omni


def embed(omni, inputs, **params):
    return omni.generate(inputs, params={"model": params})["model"].embedding


def test_a_text_gives_a_float32_vector_and_a_list_gives_a_row_for_each(omni, model):
    expected = encode(model, MIXED)
    for inputs in (MIXED[0], {"text": MIXED[0]}):
        assert embed(omni, inputs).dtype == np.float32
        assert_close(embed(omni, inputs), expected[0])
    result = omni.generate({"text": MIXED})
    assert_close(result["model"].embedding, expected)
    assert result["model"].tokens == sum(len(text.split()) + 2 for text in MIXED)
    assert result.warnings == []


def test_requests_with_different_prompts_and_lengths_keep_their_own_results(omni, model):
    asked = [(text, name) for text in MIXED * 3 for name in (None, "query", "document")]
    requests = [Request(text, params={"model": {"prompt_name": name}}) for text, name in asked]
    results, stock = together(omni, requests), SentenceTransformer(model)
    for (text, name), result in zip(asked, results, strict=True):
        assert_close(result["model"].embedding, stock.encode(text, prompt_name=name))
    assert max(result.stats["model"].largest_batch for result in results) > 1


def test_a_short_request_overtakes_a_long_list(omni):
    requests = [Request({"text": texts(30) * 1000}), Request("a cat")]
    with omni.generate_many(requests, concurrency=2) as outcomes:
        assert [index for index, _ in outcomes] == [1, 0]


@pytest.mark.parametrize(("pooling", "options"), [("cls", {}), ("mean", {"include_prompt": False})])
def test_pooling_and_the_default_prompt_come_from_the_models_files(tmp_path, pooling, options):
    model = models.embedder(tmp_path, pooling, normalizes=False, **options)
    file = Path(model, "config_sentence_transformers.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"default_prompt_name": "query"}))
    with SyncOrchestrator(stage(model)) as omni:
        given = {"text": MIXED}
        assert_close(embed(omni, given), encode(model, MIXED))
        assert_close(embed(omni, given, dimensions=8), encode(model, MIXED, truncate_dim=8))
        unit = encode(model, MIXED, normalize_embeddings=True)
        assert_close(embed(omni, given, normalize=True), unit)


def test_fewer_dimensions_are_normalised_again(omni, model):
    expected = encode(model, MIXED, truncate_dim=8, normalize_embeddings=True)
    assert_close(embed(omni, {"text": MIXED}, dimensions=8), expected)


def test_a_long_text_is_cut_as_the_library_cuts_it_with_a_warning(omni, model):
    given = texts(MAX_LENGTH - 2, MAX_LENGTH - 1, 2, 100_000)
    result = omni.generate({"text": given})
    assert_close(result["model"].embedding, encode(model, given))
    assert result["model"].tokens == 3 * MAX_LENGTH + 4
    (warning,) = result.warnings
    assert "text: items 1, 3 are cut to the 40 tokens" in warning


def test_options_add_prompts_and_change_the_length(model):
    stock = SentenceTransformer(model)
    stock.max_seq_length = 60
    (text,) = texts(100)
    with SyncOrchestrator(stage(model, prompts={"pet": "a dog "}, max_length=60)) as omni:
        assert_close(embed(omni, text, prompt_name="pet"), stock.encode(text, prompt="a dog "))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "missing 'text' or 'image'"),
        ({"text": None}, "missing 'text' or 'image'"),
        ({"text": ""}, "text: it is empty"),
        ({"text": []}, "text: expected `array` of length >= 1"),
        ({"text": ["a", ""]}, "item 1 is empty"),
        ({"text": [1, 2]}, r"text\[0\]: expected `str`"),
        ({"text": "a", "prompt": "a"}, "give one of them"),
        ({"text": "a", "image": pictures(1)}, "not both"),
        ({"image": "photo.png"}, "expected a PIL image"),
        ({"image": pictures(1)}, "takes only `text`"),
        ({"text": "a", "dimensions": 25}, "25 is over the model's 24"),
        ({"text": "a", "normalize": False}, "always normalises"),
        ({"text": "a", "prompt_name": "querry"}, "'query'"),
        ({"text": "a " * 39, "truncation": False}, "longer than the 40 tokens"),
        ({"text": "a", "lora": "x"}, "unknown argument 'lora'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(omni, inputs, message):
    with pytest.raises(InvalidRequest, match=message):
        omni.generate(inputs)


def test_a_bad_config_is_refused_with_its_cause(model, tmp_path):
    lacking = models.embedder(tmp_path / "lacking")
    weights = load_file(file := Path(lacking, "model.safetensors"))
    save_file({k: v for k, v in weights.items() if "query" not in k}, file)
    for config, message in [
        (stage(model, lora_path=model), "lora_path: .* takes no adapters"),
        (stage(model, max_length=129), "over the model's 128 positions"),
        (stage(models.cross_encoder(tmp_path / "pairs")), "needs `type: rerank`"),
        (stage(lacking), "the checkpoint lacks 2 weights"),
    ]:
        with pytest.raises(ConfigError, match=message), SyncOrchestrator(config):
            pass


def test_it_sleeps_wakes_and_takes_new_weights(model, tmp_path):
    other = models.embedder(tmp_path, seed=1)
    with SyncOrchestrator(stage(model)) as omni:
        omni.sleep("model", level=2)
        omni.wake_up("model")
        assert_close(embed(omni, {"text": MIXED}), encode(model, MIXED))
        omni.update_weights("model", Path(other, "model.safetensors"))
        omni.update_weights("model", Path(other, "2_Dense/model.safetensors"), component="2")
        assert_close(embed(omni, {"text": MIXED}), encode(other, MIXED))


def test_int8_is_close_to_float32(model):
    with SyncOrchestrator(stage(model, quantization="int8")) as omni:
        got, expected = embed(omni, {"text": MIXED}), encode(model, MIXED)
    assert 1e-5 < np.abs(got - expected).max() < 0.05


def test_a_table_of_static_embeddings_is_served(tmp_path):
    table = StaticEmbedding(words().backend_tokenizer, embedding_dim=8)
    model = models.saved(tmp_path, SentenceTransformer(modules=[table]))
    with SyncOrchestrator(stage(model)) as omni:
        result = omni.generate({"text": MIXED})
    assert_close(result["model"].embedding, encode(model, MIXED))
    assert result["model"].tokens == len(" ".join(MIXED).split()) and not result.warnings


@pytest.mark.parametrize(("save", "padding"), [(models.clip, True), (models.siglip, "max_length")])
def test_pictures_and_texts_equal_the_features_from_transformers(tmp_path, save, padding):
    model = save(tmp_path)
    pictures(1)[0].save(path := tmp_path / "photo.png")
    given = [*MIXED, str(path)]  # A picture's path is only a text.
    stock, processor = hf.AutoModel.from_pretrained(model), hf.AutoProcessor.from_pretrained(model)
    with torch.no_grad(), SyncOrchestrator(stage(model)) as omni:
        seen = stock.get_image_features(**processor(images=pictures(3), return_tensors="pt"))
        read = stock.get_text_features(
            **processor(text=given, padding=padding, return_tensors="pt")
        )
        assert_close(embed(omni, {"image": pictures(3)}), seen.pooler_output, 1e-4)
        assert_close(embed(omni, {"image": pictures(1)[0]}), seen.pooler_output[0], 1e-4)
        assert_close(embed(omni, {"text": given}), read.pooler_output, 1e-4)
        assert_close(embed(omni, given[-1]), read.pooler_output[-1], 1e-4)


@pytest.mark.system
@pytest.mark.parametrize("model", [models.MINILM, models.E5])
def test_a_real_models_hub_id_equals_the_library(model):
    given = ["query: Où est la gare ?", "  Two\nlines  ", "日本語 🙂", " ", *texts(5, 90, 300, 900)]
    with SyncOrchestrator(model) as omni:
        alone = [result["model"].embedding for result in together(omni, [*map(Request, given)])]
        assert_close(alone, encode(model, given))
        assert_close(embed(omni, {"text": given}), encode(model, given))


@pytest.mark.system
def test_siglip_matches_a_picture_to_its_description():
    colours = ["red", "green", "blue"]
    squares = [Image.new("RGB", (64, 64), colour) for colour in colours]
    with SyncOrchestrator(stage(models.SIGLIP, defaults={"normalize": True})) as omni:
        seen = embed(omni, {"image": squares})
        read = embed(omni, {"text": [f"a plain {colour} square" for colour in colours]})
    assert_close(seen, encode(models.SIGLIP, squares, normalize_embeddings=True))
    assert (seen @ read.T).argmax(1).tolist() == [0, 1, 2]
