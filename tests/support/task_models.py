"""Tiny random models for transformers' task pipelines, saved as they would be on the hub."""

import json
import string

import torch
import transformers as hf

WORDS = ["the", "a", "cat", "dog", "ran", "by", "mat", "sea", "red", "blue", "is", "this"]
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # with the usual 0.02, every input would get the same answer
}
TEXT = LAYERS | {"vocab_size": 5 + len(WORDS), "max_position_embeddings": 128, "pad_token_id": 0}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
SOUND = LAYERS | {
    "conv_dim": [8, 8],
    "conv_stride": [20, 16],
    "conv_kernel": [20, 16],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
PYRAMID = {"hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "depths": [1] * 4}
SQUARE = {"height": 32, "width": 32}


def words(**options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocab = {token: number for number, token in enumerate(tokens)}
    return hf.BertTokenizer(vocab=vocab, model_max_length=128, **options)


def untyped_words():
    return words(model_input_names=["input_ids", "attention_mask"])


def labelled(*labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {k: n for n, k in enumerate(labels)}}


def letters(folder, kind):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_lowercase]
    (folder / "vocab.json").write_text(json.dumps({k: n for n, k in enumerate(tokens)}))
    return kind(str(folder / "vocab.json"))


def bert(kind, *labels):
    return lambda _: (kind(hf.BertConfig(**TEXT, **labelled(*labels))), words())


def gpt2(kind):
    config = {"vocab_size": TEXT["vocab_size"], "n_embd": 16, "n_layer": 1, "n_head": 2}
    config |= {"bos_token_id": 2, "eos_token_id": 3}
    return lambda _: (kind(hf.GPT2Config(**config)), untyped_words())


def vit(kind):
    processor = hf.ViTImageProcessorPil(size=SQUARE)
    return lambda _: (kind(hf.ViTConfig(**VISION, **labelled("a", "b", "c"))), processor)


def clip(_):
    config = hf.CLIPConfig(text_config=TEXT | {"eos_token_id": 3}, vision_config=VISION)
    return hf.CLIPModel(config), untyped_words(), hf.ViTImageProcessorPil(size=SQUARE)


def owl(_):
    sizes = {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}
    model = hf.OwlViTForObjectDetection(hf.OwlViTConfig(**sizes))
    return model, untyped_words(), hf.OwlViTImageProcessorPil(size=SQUARE)


def glpn(_):
    config = hf.GLPNConfig(**PYRAMID, decoder_hidden_size=8, initializer_range=0.2)
    return hf.GLPNForDepthEstimation(config), hf.GLPNImageProcessorPil()


def yolos(_):
    config = hf.YolosConfig(**VISION | {"image_size": [32, 32]}, num_detection_tokens=4)
    return hf.YolosForObjectDetection(config), hf.YolosImageProcessorPil(size=SQUARE)


def segformer(_):
    config = hf.SegformerConfig(**PYRAMID)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(size=SQUARE)


def wav2vec2(folder):
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SOUND, vocab_size=31))
    return model, letters(folder, hf.Wav2Vec2CTCTokenizer), hf.Wav2Vec2FeatureExtractor()


def vits(folder):
    config = hf.VitsConfig(
        hidden_size=16,
        num_hidden_layers=1,
        ffn_dim=16,
        flow_size=16,
        upsample_initial_channel=16,
        upsample_rates=[4],
        upsample_kernel_sizes=[8],
    )
    tokenizer = letters(folder, lambda path: hf.VitsTokenizer(path, phonemize=False))
    return hf.VitsModel(config), tokenizer


MODELS = {
    "classifier": bert(hf.BertForSequenceClassification, "bad", "good"),
    "entailer": bert(hf.BertForSequenceClassification, "contradiction", "neutral", "entailment"),
    "tagger": bert(hf.BertForTokenClassification, "O", "B-PET", "I-PET"),
    "filler": bert(hf.BertForMaskedLM, "a", "b"),
    "embedder": bert(hf.BertModel, "a", "b"),
    # It lets padding into its convolution, mask or no mask.
    "leaky": lambda _: (hf.ConvBertModel(hf.ConvBertConfig(**TEXT, embedding_size=16)), words()),
    "unbatchable": gpt2(hf.GPT2ForSequenceClassification),  # as it has no pad token
    "writer": gpt2(hf.GPT2LMHeadModel),
    "viewer": vit(hf.ViTForImageClassification),
    "image-embedder": vit(hf.ViTModel),
    "clip": clip,
    "owl": owl,
    "gauge": glpn,
    "detector": yolos,
    "segmenter": segformer,
    "transcriber": wav2vec2,
    "hearer": lambda _: (
        hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(**SOUND)),
        hf.Wav2Vec2FeatureExtractor(),
    ),
    "speaker": vits,
}


def saved(name, parent):
    """Return the folder of this model under `parent`, saving it there on first use."""
    if not (folder := parent / name).exists():
        folder.mkdir()
        torch.manual_seed(0)
        for part in MODELS[name](folder):
            part.save_pretrained(folder)
    return str(folder)
