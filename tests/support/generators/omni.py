"""Qwen3-Omni: a thinker, a talker with its code predictor, and code2wav."""

import functools
import json

import torch
import transformers as hf

from .parts import (
    DECODER,
    FIRST_MARK,
    Family,
    byte_tokenizer,
    clip,
    length,
    picture,
    randomized,
    samples,
    save,
    text,
)

MARKS = {
    "audio_token": "<|audio_pad|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}
# The talker finds the turns by their roles, each of which is one token.
_OTHERS = ["im_start", "im_end", "tts_pad", "tts_bos", "tts_eos", "system", "user", "assistant"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|><|{{ m.role }}|>\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% elif p.type == 'text' %}{{ p.text }}"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|><|assistant|>\n{% endif %}"
)


def save_qwen3_omni(folder):
    marks = [*MARKS.values(), *(f"<|{name}|>" for name in _OTHERS)]
    tokenizer = byte_tokenizer(marks, eos_token="<|im_end|>", pad_token="<|tts_pad|>", **MARKS)
    id = {mark[2:-2]: FIRST_MARK + at for at, mark in enumerate(marks)}
    ids = {f"{kind}_token_id": id[f"{kind}_pad"] for kind in ("audio", "image", "video")}
    ids |= {f"{kind}_start_token_id": id[f"{kind}_start"] for kind in ("audio", "vision")}
    ids |= {"position_id_per_seconds": 13}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    experts = DECODER | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    experts |= {"head_dim": 16, "rope_parameters": rope}
    ears = {"num_mel_bins": 16, "d_model": 16, "encoder_ffn_dim": 16, "downsample_hidden_size": 4}
    ears |= {"encoder_layers": 2, "encoder_attention_heads": 2, "output_dim": 32}
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    eyes |= {"depth": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    # As published, the last 1024 of the talker's tokens are not codes.
    controls = ["pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id"]
    codes = {"vocab_size": 64, "num_code_groups": 4, "head_dim": 16}
    config = hf.Qwen3OmniMoeConfig(
        thinker_config=ids
        | {"user_token_id": id["user"], "audio_config": ears, "vision_config": eyes}
        | {"text_config": experts | {"vocab_size": len(tokenizer)}},
        talker_config=ids
        | {f"codec_{name}": 100 + at for at, name in enumerate(controls)}
        | {
            "text_config": experts | {"vocab_size": 1088, "shared_expert_intermediate_size": 16},
            "code_predictor_config": DECODER | codes,
            "num_code_groups": 4,
            "thinker_hidden_size": 32,
            "accept_hidden_layer": 1,
            "spatial_merge_size": 2,
            "speaker_id": {"chelsie": 110, "ethan": 111},
        },
        code2wav_config=DECODER
        | {"codebook_size": 64, "num_quantizers": 4, "decoder_dim": 16, "sliding_window": 4}
        | {"upsample_rates": [4, 3], "upsampling_ratios": [2, 2]},
        **{f"{name}_token_id": id[name] for name in _OTHERS},
    )
    model = hf.Qwen3OmniMoeForConditionalGeneration(config)
    randomized(model, experts=4, codec_head=2, code2wav__decoder=0.6)
    head, first = model.thinker.lm_head.weight.data, tokenizer.convert_tokens_to_ids("a")
    head[:first] = head[first + 26 :] = 0  # It writes letters, and neither model ends early.
    model.talker.codec_head.weight.data[102] = 0
    save(folder, model, tokenizer)
    sound = hf.WhisperFeatureExtractor(feature_size=16).to_dict()
    pictures = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "merge_size": 2}
    pictures |= {"min_pixels": 64 * 64, "max_pixels": 128 * 128, "temporal_patch_size": 2}
    named = {"processor_class": "Qwen3OmniMoeProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(sound | pictures | named))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": _TEMPLATE}))


def request(i):
    """Requests 0 to 3 have text alone, with sound, with a picture, and with both."""
    inputs = {"text": text(i)} | ({"audio": clip(i, 16_000)} if i % 2 else {})
    inputs |= {"image": picture(i // 2)} if i % 4 > 1 else {}
    limits = {"thinker_max_new_tokens": length(i + 1) // 2 + 2, "talker_max_new_tokens": length(i)}
    return inputs, limits | {"speaker": ("Ethan", "Chelsie")[i % 2]}


@functools.cache
def _loaded(folder):
    model = hf.AutoModelForMultimodalLM.from_pretrained(folder)
    # Without this, Qwen3-Omni's talker fails on a prompt with both sound and a picture.
    model.talker.config.audio_config = model.thinker.config.audio_config
    stock = getattr(hf, type(model).__name__.replace("ForConditionalGeneration", "Processor"))

    class Processor(stock):  # Without the video part, which needs torchvision.
        def __init__(self, image_processor, feature_extractor, tokenizer, chat_template=None):
            super().__init__(image_processor, feature_extractor, tokenizer, None, chat_template)

        def check_argument_for_proper_class(self, name, part):
            return type(part)

    return Processor.from_pretrained(folder), model


def answer(folder, messages, seed, **params):
    """Return the text and the speech of Qwen3-Omni or Qwen2.5-Omni."""
    processor, model = _loaded(folder)
    torch.manual_seed(seed)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
    tokens, wave = model.generate(**inputs, **params)
    words = processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return {"text": words} | samples(wave)


def stock(folder, i, seed):
    inputs, params = request(i)
    if "audio" in inputs:
        inputs["audio"] = inputs["audio"].mono(16_000)
    kinds = [kind for kind in ("image", "audio", "text") if kind in inputs]
    content = [{"type": kind, kind: inputs[kind]} for kind in kinds]
    return answer(folder, [{"role": "user", "content": content}], seed, **params)


FAMILIES = {"qwen3_omni": Family("any-to-any", save_qwen3_omni, request, stock)}
