"""Qwen2.5-Omni with tiny random weights, in the published checkpoints' layout, and its config."""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    Qwen2_5OmniConfig,
    Qwen2_5OmniForConditionalGeneration,
    Qwen2Tokenizer,
    WhisperFeatureExtractor,
)

from omnistage.orchestrator.config.loading import read_source

SHIPPED = read_source("qwen_omni")
SYSTEM = SHIPPED.data["stages"]["thinker"]["system"]
SHORT = {"thinker": {"max_tokens": 12}, "talker": {"max_tokens": 24}, "token2wav": {"num_steps": 3}}
MARKS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% elif part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_bos|><|{{ part.type | upper }}|><|vision_eos|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTEXT = 2048
LONGEST_CLIP_S = 4
_PUBLISHED_NAMES = {
    "thinker.model.language_model.": "thinker.model.",
    "thinker.model.audio_tower.": "thinker.audio_tower.",
    "thinker.model.visual.": "thinker.visual.",
}


def build(folder):
    vocabulary = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = Qwen2Tokenizer(
        vocab={token: id for id, token in enumerate(vocabulary)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=MARKS,
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(folder)
    _write(folder / "chat_template.json", {"chat_template": TEMPLATE})
    sound = WhisperFeatureExtractor(feature_size=16, chunk_length=LONGEST_CLIP_S).to_dict()
    pictures = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2}
    pictures |= {"min_pixels": 56 * 56, "max_pixels": 140 * 140, "temporal_patch_size": 2}
    _write(folder / "preprocessor_config.json", sound | pictures)
    _write(folder / "generation_config.json", {"_from_model_config": True})  # it names no EOS

    torch.manual_seed(0)
    config = _config(tokenizer)
    config.save_pretrained(folder)
    weights = Qwen2_5OmniForConditionalGeneration(config).state_dict()
    for name, weight in weights.items():
        if weight.ndim > 1:
            weight.normal_(std=1 if "embed_tokens" in name else weight[0].numel() ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
        if name.endswith(("q_proj.weight", "codec_head.weight")):
            weight.mul_(3)  # a wrong position or thought then changes the tokens
    # So that both models often end by themselves, and the wave is not clipped.
    weights["thinker.lm_head.weight"][tokenizer.eos_token_id] *= 0.8
    weights["talker.codec_head.weight"][8294] *= 1.5
    weights["token2wav.code2wav_bigvgan_model.conv_post.weight"] *= 0.05
    for ours, theirs in _PUBLISHED_NAMES.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    names = sorted(weights)
    files = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(names)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in names if files[name] == file}, folder / file)
    _write(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    speakers = {
        name: {"bos_token": token, "cond": torch.randn(1, 8), "ref_mel": torch.randn(1, 20, 8)}
        for name, token in (("Chelsie", 283), ("Ethan", 284))
    }
    torch.save(speakers, folder / "spk_dict.pt")
    return folder


def _write(path, data):
    path.write_text(json.dumps(data))


def _config(tokenizer):
    id = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()}
    marks = {f"{kind}_token_index": id[f"{kind}_token"] for kind in ("audio", "image", "video")}
    for kind in ("audio", "vision"):
        marks[f"{kind}_start_token_id"] = id[f"{kind}_bos_token"]
        marks[f"{kind}_end_token_id"] = id[f"{kind}_eos_token"]

    def decoder(width):
        return {
            "hidden_size": width,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": width // 16,
            "num_key_value_heads": 1,
            "max_position_embeddings": CONTEXT,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}
            | {"mrope_section": [2, 3, 3]},
        }

    ears = {"num_mel_bins": 16, "d_model": 16, "encoder_ffn_dim": 16, "output_dim": 48}
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    dit = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
    dit |= {"emb_dim": 8, "mel_dim": 8, "enc_emb_dim": 8, "enc_dim": 8, "num_embeds": 8447}
    dit |= {"enc_channels": [8, 8, 8, 8, 24], "enc_attention_channels": 4, "enc_se_channels": 4}
    return Qwen2_5OmniConfig(
        thinker_config={
            **marks,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
            "text_config": decoder(48) | {"vocab_size": 288},
            "audio_config": ears | {"encoder_layers": 1, "encoder_attention_heads": 2},
            "vision_config": eyes | {"depth": 2, "fullatt_block_indexes": [1]},
        },
        talker_config={
            **marks,
            **decoder(32),
            "head_dim": 16,
            "embedding_size": 48,
            "tts_text_pad_token_id": 280,
            "tts_text_start_token_id": 281,
            "tts_text_end_token_id": 282,
        },
        token2wav_config={
            "dit_config": dit | {"look_ahead_layers": [1], "look_backward_layers": [0]},
            "bigvgan_config": {
                "mel_dim": 8,
                "upsample_initial_channel": 16,
                "resblock_kernel_sizes": [3],
                "resblock_dilation_sizes": [[1, 3, 5]],
                "upsample_rates": [5, 2],
                "upsample_kernel_sizes": [11, 4],
            },
        },
    )


def config(model, inline=True, **changes):
    stages = {
        name: stage | {"model": str(model), "inline": inline} | changes.get(name, {})
        for name, stage in SHIPPED.data["stages"].items()
    }
    return replace(SHIPPED, data={"stages": stages})  # every stage is in a result


def params(**changes):
    return {name: own | changes.get(name, {}) for name, own in SHORT.items()}


def check_quantized(small, plain, request, limits):
    """Check that each stage of `small` is smaller, and that a deep sleep changes no output."""
    before = small.generate(request, seed=0, params=limits)
    for stage in plain.config.stages:
        sizes = [omni.health()[stage][0].ranks[0].weight_bytes for omni in (small, plain)]
        assert sizes[0] < sizes[1]
        small.sleep(stage, level=2)
        small.wake_up(stage)
    after = small.generate(request, seed=0, params=limits)
    assert before["talker"].codes and before[stage].audio.samples.std() > 0
    assert all(after[stage] == before[stage] for stage in plain.config.stages)
