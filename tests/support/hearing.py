"""Tiny random models that take sound or video, with real processors, and their stock outputs."""

import base64
import io

import numpy as np
import torch
import transformers as hf
from PIL import Image

from omnistage import Audio
from tests.stage_configs import tiny_omni
from tests.support.generators.others import save_voxtral
from tests.support.multimodal import saved, tokenizer_with

RATE = 16_000


def sound(seed, seconds=1.0):
    """Return a sweep in noise, which each seed makes unlike the others."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * RATE)) / RATE
    sweep = np.sin(2 * np.pi * random.uniform(100, 3000) * time * (1 + time % 1))
    return Audio(0.4 * sweep + random.uniform(0, 0.1) * random.normal(size=len(time)), RATE)


def picture(seed, size=(48, 40)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(blocks).resize(size)


def film(seed, count=8, size=(64, 64)):
    return [picture(100 * seed + index, size) for index in range(count)]


def user(*parts):
    kinds = {str: "text", Audio: "audio", list: "video", bytes: "video"}
    named = [(kinds.get(type(part), "image"), part) for part in parts]
    return [{"role": "user", "content": [{"type": kind, kind: part} for kind, part in named]}]


def _template(**placeholders):
    return (
        "{% for m in messages %}{{ m.role }}: "
        "{{ m.content if m.content is string }}{% for p in m.content if p is mapping %}"
        f"{{{{ p.text if p.type == 'text' else {placeholders}[p.type] }}}}"
        "{% endfor %}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )


def _save(folder, processor, config, noise=0.3):
    torch.manual_seed(0)
    saved(hf.AutoModelForMultimodalLM.from_config(config), folder, processor, noise=noise)


def qwen2_audio(folder):
    """It has no `get_audio_features`, and its feature extractor cuts a clip at 4 s."""
    marks = {"audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    tokenizer, text = tokenizer_with(audio_token="<|AUDIO|>", **marks)
    extractor = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=4)
    ears = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    config = hf.Qwen2AudioConfig(
        audio_config=ears | {"num_mel_bins": 16, "max_source_positions": 200},
        text_config=hf.Qwen2Config(**text),
        audio_token_index=tokenizer.audio_token_id,
    )
    _save(folder, hf.Qwen2AudioProcessor(extractor, tokenizer), config)


voxtral = save_voxtral  # Its processor has no Jinja template, and splits a long clip.
qwen_omni = tiny_omni.build  # A whole checkpoint, with a talker.


def gemma4(folder):
    """Pictures attend both ways, and each layer looks the token ids up again."""
    names = ("image", "boi", "eoi", "audio", "boa", "eoa")
    tokenizer, text = tokenizer_with(**{f"{name}_token": f"<{name}>" for name in names})
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(max_soft_tokens=70, patch_size=2),
        tokenizer,
        hf.Gemma4VideoProcessor(max_soft_tokens=70, patch_size=2, num_frames=2),
        _template(image="<image>", audio="<audio>", video="<|video|>"),
    )
    text |= {"vocab_size_per_layer_input": text["vocab_size"], "hidden_size_per_layer_input": 4}
    text |= {"global_head_dim": 8, "use_bidirectional_attention": "vision", "sliding_window": 32}
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    eyes = {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    config = hf.Gemma4Config(
        text_config=text | {"tie_word_embeddings": False},
        vision_config=tower | eyes,
        audio_config=tower | {"subsampling_conv_channels": [128, 4], "output_proj_dims": 16},
        tie_word_embeddings=False,
        **{
            f"{k}_token_id": getattr(processor, f"{k}_token_id")
            for k in ("image", "audio", "video")
        },
    )
    _save(folder, processor, config)


def _qwen_parts(section):
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    tokenizer, text = tokenizer_with(**{f"{n}_token": f"<|{mark}|>" for n, mark in names.items()})
    marks = {k: f"<|vision_start|><|{k}_pad|><|vision_end|>" for k in ("image", "video")}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}
    return tokenizer, _template(**marks), {"text_config": text | {"rope_parameters": rope}, **ids}


_QWEN_EYES = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def qwen2_5_vl(folder):
    """A video's positions follow its time, and its processor chooses no frames."""
    tokenizer, template, config = _qwen_parts([2, 1, 1])
    size = {"min_pixels": 56 * 56, "max_pixels": 112 * 112}
    parts = hf.Qwen2VLImageProcessor(**size), tokenizer, hf.Qwen2VLVideoProcessor(**size)
    eyes = _QWEN_EYES | {"out_hidden_size": 32, "fullatt_block_indexes": [1]}
    eyes["tokens_per_second"] = 25  # A video then ends at a higher position than the text after it.
    processor = hf.Qwen2_5_VLProcessor(*parts, chat_template=template)
    _save(folder, processor, hf.Qwen2_5_VLConfig(vision_config=eyes, **config))


def qwen3_vl(folder):
    """Its tower feeds inner layers, and its processor chooses frames and writes their times."""
    tokenizer, template, config = _qwen_parts([2, 1, 1])
    pictures = hf.Qwen2VLImageProcessor(min_pixels=64 * 64, max_pixels=128 * 128, patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(size={"shortest_edge": 64 * 64, "longest_edge": 2**17})
    eyes = _QWEN_EYES | {"out_hidden_size": 32, "deepstack_visual_indexes": [0, 1]}
    processor = hf.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=template)
    _save(folder, processor, hf.Qwen3VLConfig(vision_config=eyes, **config))


class Stock:
    """A saved model and its processor in plain transformers."""

    def __init__(self, folder):
        config = hf.AutoConfig.from_pretrained(folder)
        config = getattr(config, "thinker_config", config)
        self.model = hf.AutoModelForMultimodalLM.from_pretrained(folder, config=config)
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self._eos = self.model.generation_config.eos_token_id or getattr(
            config, "eos_token_id", None
        )

    def greedy(self, messages, generate=None, **processor_kwargs):
        messages = [{**m, "content": [*map(self._part, m["content"])]} for m in messages]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        options |= {"add_generation_prompt": True, "processor_kwargs": processor_kwargs}
        given = self.processor.apply_chat_template(messages, **options)
        settings = {"max_new_tokens": 10, "repetition_penalty": 1.5, "eos_token_id": self._eos}
        made = self.model.generate(**given, **settings | (generate or {}))
        return made[0, given["input_ids"].shape[1] :].tolist()

    def _part(self, part):
        if isinstance(part.get("video"), list):
            return part | {"video": np.stack(part["video"])}
        if part["type"] != "audio":
            return part
        if self.processor.chat_template:
            return part | {"audio": part["audio"].samples}
        import soundfile  # Only the tests marked `media` have it.

        soundfile.write(file := io.BytesIO(), part["audio"].samples, RATE, "FLOAT", format="WAV")
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}
