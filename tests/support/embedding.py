"""Tiny random models for embedding and rerank stages, and what the stock library gives for them."""

import random

import numpy as np
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

from tests.support.task_models import SQUARE, TEXT, VISION, WORDS, labelled, untyped_words, words

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIGLIP = "google/siglip-base-patch16-224"
PROMPTS = {"query": "is this ", "document": "the sea "}
MAX_LENGTH = 40
WIDE = TEXT | {"hidden_size": 32, "intermediate_size": 64}  # Quantization needs 32 inputs.


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def embedder(folder, pooling="mean", *, normalizes=True, seed=0, **pooling_options):
    """Save a model with prompts, a dense layer, and a length below the transformer's own."""
    torch.manual_seed(seed)
    bert = saved(folder / "bert", hf.BertModel(hf.BertConfig(**WIDE)), words())
    modules = [
        Transformer(bert, max_seq_length=MAX_LENGTH),
        Pooling(32, pooling, **pooling_options),
        Dense(32, 24),
        *[Normalize()] * normalizes,
    ]
    return saved(folder / "model", SentenceTransformer(modules=modules, prompts=PROMPTS))


def cross_encoder(folder, labels=("LABEL_0",), **config):
    torch.manual_seed(0)
    config = hf.BertConfig(**WIDE, **labelled(*labels), **config)
    return saved(folder, hf.BertForSequenceClassification(config), words())


def clip(folder):
    torch.manual_seed(0)
    config = hf.CLIPConfig(text_config=TEXT | {"eos_token_id": 3}, vision_config=VISION)
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)
    return saved(folder, hf.CLIPModel(config), hf.CLIPProcessor(pictures, untyped_words()))


def siglip(folder):
    torch.manual_seed(0)
    model = hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=VISION))
    tokenizer = words(model_input_names=["input_ids"])
    return saved(
        folder, model, hf.SiglipProcessor(hf.SiglipImageProcessorPil(size=SQUARE), tokenizer)
    )


def encode(model, inputs, **options):
    return SentenceTransformer(model, device="cpu").encode(inputs, **options)


def predict(model, query, documents, **options):
    return CrossEncoder(model, device="cpu").predict([(query, d) for d in documents], **options)


def texts(*lengths):
    """Return a text for each number of words. Each word is one token of the tiny models."""
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def pictures(count):
    chance = np.random.default_rng(0)
    return [
        Image.fromarray(chance.integers(256, size=(40, 50, 3), dtype="u1")) for _ in range(count)
    ]


def stage(model, kind="embedding", **options):
    return {"stages": {"model": {"type": kind, "model": model, "inline": True} | options}}


def assert_close(got, expected, tolerance=2e-5):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
