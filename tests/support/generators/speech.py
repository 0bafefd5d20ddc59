"""The speech generators that can clone a voice: CSM, Dia, VibeVoice, Pocket TTS and Higgs Audio."""

from functools import partial

import torch
import transformers as hf
from safetensors.torch import save_file

from .parts import (
    DECODER,
    FIRST_MARK,
    REF_TEXT,
    Family,
    byte_tokenizer,
    clip,
    length,
    loaded,
    randomized,
    samples,
    save,
    saved_codec,
    text,
    turn,
)

CHAT = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
# Mimi with its published strides, which CSM's processor assumes: 1920 samples for each frame.
MIMI = DECODER | {"hidden_size": 16, "num_filters": 2, "upsample_groups": 16, "sliding_window": 8}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "codebook_dim": 4}


def _parts(each_text, each_audio):
    return (
        "{% for p in m.content %}{% if p.type == 'text' %}"
        + each_text
        + "{% else %}"
        + each_audio
        + "{% endif %}{% endfor %}"
    )


def save_csm(folder, *, codec=None, depth=None, codebooks=4, codebook_size=64, **sizes):
    """`sizes` are the backbone's, `depth` the depth decoder's, and `codec` a `MimiConfig`."""
    marks = ["<|begin_of_text|>", "<|end_of_text|>", "<|AUDIO|>", "<|audio_eos|>"]
    tokenizer = byte_tokenizer(
        marks,
        f"{marks[0]} $A {marks[1]}",
        bos_token=marks[0],
        eos_token=marks[1],
        pad_token=marks[1],
    )
    template = (
        "{% for m in messages %}{% if not m.role.isdigit() %}"
        "{{ raise_exception('a role is the number of a speaker') }}{% endif %}"
        "{{ bos_token }}[{{ m.role }}]"
        + _parts("{{ p.text }}{{ eos_token }}", "<|AUDIO|><|audio_eos|>")
        + "{% endfor %}"
    )
    codes = {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
    codec = codec or hf.MimiConfig(
        **MIMI, **codes, codebook_size=codebook_size, num_quantizers=codebooks
    )
    sizes, codes = DECODER | sizes, {"num_codebooks": codebooks, "vocab_size": codec.codebook_size}
    depth = DECODER | (depth or {}) | codes | {"backbone_hidden_size": sizes["hidden_size"]}
    config = hf.CsmConfig(
        **sizes,
        **codes,
        text_vocab_size=len(tokenizer),
        bos_token_id=FIRST_MARK,
        pad_token_id=FIRST_MARK + 2,
        audio_token_id=FIRST_MARK + 2,
        audio_eos_token_id=FIRST_MARK + 3,
        codebook_pad_token_id=codec.codebook_size - 1,
        depth_decoder_config=depth,
        codec_config=codec,
    )
    model = randomized(hf.CsmForConditionalGeneration(config), lm_head=2, codebooks_head=8)
    sampling = {"do_sample": True, "temperature": 0.9, "top_k": 50}
    model.depth_decoder.generation_config.update(**sampling)
    processor = hf.CsmProcessor(hf.EncodecFeatureExtractor(), tokenizer, template)
    save(folder, model, processor, **sampling, max_new_tokens=125)


def _csm(processor, model, i, reference):
    earlier = [] if reference is None else [turn("0", REF_TEXT, reference)]
    inputs = processor.apply_chat_template([*earlier, turn("0", text(i))], **CHAT)
    return model.generate(**inputs, output_audio=True, max_new_tokens=length(i))[0]


def save_dia(folder):
    heads = {"head_dim": 16, "cross_head_dim": 16, "cross_hidden_size": 32}
    heads |= {"cross_num_attention_heads": 2, "cross_num_key_value_heads": 2}
    config = hf.DiaConfig(
        encoder_config=DECODER | {"head_dim": 16, "num_key_value_heads": 2},
        decoder_config=DECODER | heads,
    )
    # Its attention is not scaled, so large queries would make it chaotic.
    model = randomized(hf.DiaForConditionalGeneration(config), q_proj=0.25, logits_dense=2)
    model.logits_dense.weight.data.view(9, 1028, -1)[:, 1024:] = 0  # It runs to its limit.
    codec = randomized(hf.DacModel(hf.DacConfig(**DAC, sampling_rate=44_100)), decoder__conv2=0.02)
    extractor = hf.DiaFeatureExtractor(sampling_rate=44_100)
    processor = hf.DiaProcessor(extractor, hf.DiaTokenizer(), saved_codec(folder, codec))
    ids = {"bos_token_id": 1026, "eos_token_id": 1024, "pad_token_id": 1025}
    sampling = {"do_sample": True, "temperature": 1.8, "top_k": 50, "top_p": 0.9}
    save(folder, model, processor, **ids, **sampling, guidance_scale=3.0, max_length=3072)


def _dia(processor, model, i, reference):
    script = f"[S1] {text(i)}" if reference is None else f"[S1] {REF_TEXT} [S1] {text(i)}"
    inputs = processor(text=[script], audio=reference, padding=True, return_tensors="pt")
    codes = model.generate(**inputs, max_new_tokens=length(i) + 16)
    mask = inputs["decoder_attention_mask"]
    skipped = None if reference is None else processor.get_audio_prompt_len(mask)
    return processor.batch_decode(codes, audio_prompt_len=skipped)[0]


def save_vibevoice(folder):
    marks = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"]
    tokenizer = byte_tokenizer(marks, eos_token=marks[0], pad_token=marks[0])
    template = (
        "{% for m in messages %}"
        + _parts("", "Voice {{ m.role }}:" + marks[1] + marks[3] + marks[2])
        + "{% endfor %}{% for m in messages %}"
        + _parts(" Speaker {{ m.role }}: {{ p.text }}", "")
        + "{% endfor %}{% if add_generation_prompt %} Speech:"
        + marks[1]
        + "{% endif %}"
    )
    codec = {"hidden_size": 8, "num_filters": 4, "downsampling_ratios": [8, 10], "depths": [1] * 3}
    config = hf.VibeVoiceConfig(
        text_config=hf.Qwen2Config(**DECODER, vocab_size=len(tokenizer)),
        audio_config=hf.VibeVoiceAcousticTokenizerConfig(**codec),
        semantic_model_config=hf.VibeVoiceAcousticTokenizerEncoderConfig(**codec),
        diffusion_head_config={"num_hidden_layers": 2, "intermediate_size": 32},
        pad_token_id=FIRST_MARK,
        eos_token_id=FIRST_MARK,
        audio_bos_token_id=FIRST_MARK + 1,
        audio_eos_token_id=FIRST_MARK + 2,
        audio_token_id=FIRST_MARK + 3,
    )
    model = hf.VibeVoiceForConditionalGeneration(config)
    randomized(model, q_proj=0.5, diffusion_head=0.5, decoder__head=0.05)
    # It picks its tokens greedily, and this makes most of them the one that asks for a frame.
    model.lm_head.weight.data[FIRST_MARK : FIRST_MARK + 3] = 0
    model.lm_head.weight.data[FIRST_MARK + 3] = torch.eye(32)[0]
    for layer in model.model.language_model.layers:
        layer.mlp.down_proj.weight.data[0] = layer.self_attn.o_proj.weight.data[0] = 0
    model.get_input_embeddings().weight.data[:, 0] = 1
    for connector in (model.model.multi_modal_projector, model.model.semantic_connector):
        *_, last = (each for each in connector.modules() if isinstance(each, torch.nn.Linear))
        last.weight.data[0], last.bias.data[0] = 0, 0.5
    model.model.latent_scaling_factor.data.fill_(1)
    model.model.latent_bias_factor.data.fill_(0)
    extractor = hf.VibeVoiceAcousticTokenizerFeatureExtractor(pad_to_multiple_of=80)
    processor = hf.VibeVoiceProcessor(extractor, tokenizer, template)
    generation = {"guidance_scale": 1.3, "num_diffusion_steps": 3, "max_new_tokens": 40}
    save(folder, model, processor, **generation, eos_token_id=FIRST_MARK, pad_token_id=FIRST_MARK)


def _vibevoice(processor, model, i, reference):
    messages = [turn("0", text(i), reference)]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **CHAT)
    return model.generate(**inputs, max_new_tokens=length(i))[0]


def save_pocket_tts(folder):
    names = ["audio_prompt", "audio_latent", "audio_prompt_bos", "audio_bos"]
    marks = {f"{name}_token": f"<|{name}|>" for name in names}
    tokenizer = byte_tokenizer([*marks.values(), "<pad>"], pad_token="<pad>", **marks)
    template = (
        "{% for m in messages %}"
        + _parts("", "<|audio_prompt_bos|><|audio_prompt|>")
        + _parts("{{ p.text }}", "")
        + "{% endfor %}{% if add_generation_prompt %}<|audio_bos|>{% endif %}"
    )
    flow = {"hidden_size": 16, "num_hidden_layers": 2, "latent_dim": 8, "condition_dim": 32}
    config = hf.PocketTTSConfig(
        **DECODER,
        **{f"{name}_token_id": FIRST_MARK + at for at, name in enumerate(names)},
        pad_token_id=FIRST_MARK + 4,
        vocab_size=len(tokenizer),
        latent_dim=8,
        flow_head_config=flow,
    )
    model = randomized(hf.PocketTTSForConditionalGeneration(config), q_proj=0.5)
    codec = hf.PocketTTSAudioTokenizerModel(hf.PocketTTSAudioTokenizerConfig(**MIMI, latent_dim=8))
    codec = saved_codec(folder, randomized(codec))
    processor = hf.PocketTTSProcessor(hf.PocketTTSFeatureExtractor(), tokenizer, codec, template)
    save(folder, model, processor, do_sample=True, temperature=0.7, eos_threshold=2.5)
    (folder / "voices").mkdir()  # A shipped voice is the cache of its recording.
    names = [f"layers.{layer}.{kind}" for layer in range(2) for kind in ("keys", "values")]
    save_file(
        {name: torch.randn(1, 1, 5, 16) for name in names}, folder / "voices/alba.safetensors"
    )


def _pocket_tts(processor, model, i, reference):
    messages = [turn("user", text(i), reference)]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **CHAT)
    return processor.decode(model.generate(**inputs, max_new_tokens=length(i))[0])


def save_higgs(folder):
    marks = ["<|eot_id|>", "<|AUDIO_OUT|>", "<|audio_out_bos|>", "<|reserved_special_token_6|>"]
    tokenizer = byte_tokenizer([*marks, "<|audio_eos|>"], eos_token=marks[0], pad_token=marks[0])
    template = (
        "{% if messages[0].role != 'system' %}{{ raise_exception('no system message') }}{% endif %}"
        "{% for m in messages %}{{ m.role }}: "
        + _parts("{{ p.text }}", "<|audio_out_bos|><|AUDIO_OUT|><|audio_eos|>")
        + "<|eot_id|>{% endfor %}"
        + "{% if add_generation_prompt %}assistant: <|audio_out_bos|>{% endif %}"
    )
    listener = {k: v for k, v in DECODER.items() if "key" not in k} | {"conv_dim": [8] * 7}
    strides = {"downsampling_ratios": [8, 5, 4, 2, 3], "upsampling_ratios": [8, 5, 4, 2, 3]}
    codec = hf.HiggsAudioV2TokenizerConfig(
        acoustic_model_config=DAC | strides | {"model_type": "dac", "hidden_size": 8},
        semantic_model_config=listener | {"model_type": "hubert", "num_conv_pos_embeddings": 16},
        target_bandwidths=[0.6],  # Four codebooks, of 6 bits at 25 Hz.
        codebook_size=64,
        codebook_dim=8,
    )
    codec = randomized(hf.HiggsAudioV2TokenizerModel(codec), acoustic_decoder__conv2=0.02)
    ends = {"audio_stream_bos_id": 64, "audio_stream_eos_id": 65}
    config = hf.HiggsAudioV2Config(
        **DECODER,
        **ends,
        head_dim=16,
        vocab_size=len(tokenizer),
        num_codebooks=4,
        codebook_size=66,
        pad_token_id=FIRST_MARK,
        eos_token_id=FIRST_MARK,
        audio_token_id=FIRST_MARK + 1,
        audio_bos_token_id=FIRST_MARK + 2,
        audio_delay_token_id=FIRST_MARK + 3,
    )
    model = randomized(hf.HiggsAudioV2ForConditionalGeneration(config), audio_lm_head=3)
    model.audio_lm_head.weight.data.view(4, 66, -1)[:, 64:] = 0  # It seldom ends by itself.
    extractor = hf.DacFeatureExtractor(sampling_rate=24_000, hop_length=960)
    codec = saved_codec(folder, codec)
    processor = hf.HiggsAudioV2Processor(extractor, tokenizer, codec, template, **ends)
    sampling = {"do_sample": True, "top_k": 20, "top_p": 0.95}
    save(folder, model, processor, **sampling, ras_win_len=7, ras_win_max_num_repeat=2)


def _higgs(processor, model, i, reference):
    messages = [turn("system", "Generate audio following instruction.")]
    messages += [turn("scene", "Audio is recorded from a quiet room.")]
    if reference is not None:
        messages += [turn("user", REF_TEXT), turn("assistant", sound=reference)]
    messages += [turn("user", text(i))]
    inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **CHAT)
    return processor.batch_decode(model.generate(**inputs, max_new_tokens=length(i)))[0]


def _family(save, usage, *, rate=24_000, delay=0, reads_text=True, media=False):
    def reference(i):
        return clip(i, rate, 0.2 + 0.05 * (i % 4))

    def request(i, clones=False):
        cloning = {"ref_audio": reference(i)} | ({"ref_text": REF_TEXT} if reads_text else {})
        return {"text": text(i)} | (cloning if clones else {}), {
            "max_new_tokens": length(i) + delay
        }

    def stock(folder, i, seed, clones=False):
        auto = "AutoModel" + ("ForSpeechSeq2Seq" if usage is _dia else "ForTextToWaveform")
        processor, model = loaded(folder, auto)
        torch.manual_seed(seed)
        return samples(usage(processor, model, i, reference(i).mono(rate) if clones else None))

    cloning = partial(request, clones=True), partial(stock, clones=True)
    return Family("text-to-audio", save, request, stock, *cloning, media)


FAMILIES = {
    "csm": _family(save_csm, _csm),
    "dia": _family(save_dia, _dia, rate=44_100, delay=16),
    "vibevoice": _family(save_vibevoice, _vibevoice, reads_text=False),
    "pocket_tts": _family(save_pocket_tts, _pocket_tts, reads_text=False),
    "higgs": _family(save_higgs, _higgs, media=True),
}
