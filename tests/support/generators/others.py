"""MusicGen and Bark, the transcribers Moonshine and Voxtral, and Janus."""

import base64
import json

import numpy as np
import torch
import transformers as hf

from .parts import (
    DECODER,
    FIRST_MARK,
    Family,
    byte_tokenizer,
    clip,
    length,
    loaded,
    randomized,
    samples,
    save,
    text,
    turn,
)

SPEECH = "automatic-speech-recognition"
ENCODEC = {"hidden_size": 8, "num_filters": 2, "num_lstm_layers": 1, "codebook_size": 64}
BARK_VOICE = "v2/en_speaker_1"


def _worded(i):
    return {"text": text(i)}, {"max_new_tokens": length(i)}


def save_musicgen(folder):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    tokenizer = hf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    decoder = {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 64, "bos_token_id": 64}
    config = hf.MusicgenConfig(
        text_encoder=hf.T5Config(**t5, vocab_size=len(pieces)),
        audio_encoder=hf.EncodecConfig(**ENCODEC, sampling_rate=32_000, target_bandwidths=[2.4]),
        decoder=hf.MusicgenDecoderConfig(**decoder, **ids, vocab_size=64),
    )
    model = randomized(hf.MusicgenForConditionalGeneration(config))
    processor = hf.MusicgenProcessor(hf.EncodecFeatureExtractor(sampling_rate=32_000), tokenizer)
    generation = {"do_sample": True, "guidance_scale": 3.0, "max_length": 1500}
    save(folder, model, processor, **ids, **generation, decoder_start_token_id=64)


def musicgen(folder, i, seed):
    processor, model = loaded(folder)
    torch.manual_seed(seed)
    inputs = processor(text=[text(i)], padding=True, return_tensors="pt")
    return samples(model.generate(**inputs, max_new_tokens=length(i)))


def save_bark(folder):
    letters = [*map(chr, range(33, 127))]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    tokenizer = hf.BertTokenizer(vocab={piece: id for id, piece in enumerate(pieces)})

    def part(inputs, outputs):
        sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 2}
        return sizes | {"input_vocab_size": inputs, "output_vocab_size": outputs}

    # There are 50 semantic tokens, and the coarse model adds two codebooks of 64 to them.
    config = hf.BarkConfig(
        semantic_config=part(260, 56),
        coarse_acoustics_config=part(182, 182),
        fine_acoustics_config=part(66, 66) | {"n_codes_total": 4},
        codec_config=hf.EncodecConfig(**ENCODEC, target_bandwidths=[1.8]),
    )
    model = randomized(hf.BarkModel(config), fine_acoustics__input_embeds=0.3, att_proj=1.5)
    model.semantic.lm_head.weight.data[50] = 0  # It seldom ends by itself.
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20}
    semantic = {"eos_token_id": 50, "semantic_vocab_size": 50, "text_encoding_offset": 56}
    semantic |= {"text_pad_token": 255, "semantic_infer_token": 259, "max_new_tokens": 40}
    coarse = {"coarse_semantic_pad_token": 178, "coarse_infer_token": 180}
    coarse |= {"max_coarse_input_length": 32, "max_coarse_history": 30, "sliding_window_len": 20}
    fine = {"temperature": 0.5, "n_fine_codebooks": 4}
    fine |= {"max_fine_history_length": 32, "max_fine_input_length": 64}
    save(
        folder,
        model,
        hf.BarkProcessor(tokenizer),
        semantic_config=sampling | semantic,
        coarse_acoustics_config=sampling | coarse,
        fine_acoustics_config=fine,
        sample_rate=24_000,
        codebook_size=64,
    )
    (folder / "speaker_embeddings/v2").mkdir(parents=True)
    shapes = {"semantic_prompt": 12, "coarse_prompt": (2, 18), "fine_prompt": (4, 18)}
    files = {name: f"speaker_embeddings/{BARK_VOICE}_{name}.npy" for name in shapes}
    for name, shape in shapes.items():
        np.save(folder / files[name], np.random.default_rng(0).integers(0, 50, shape))
    index = {"repo_or_path": str(folder), BARK_VOICE: files}
    (folder / "speaker_embeddings_path.json").write_text(json.dumps(index))


def _bark_request(i):
    voice = {"voice": BARK_VOICE} if i % 2 else {}
    return {"text": text(i)}, {"semantic_max_new_tokens": length(i) // 2 + 2} | voice


def bark(folder, i, seed):
    processor, model = loaded(folder)
    torch.manual_seed(seed)
    inputs = processor(text(i), voice_preset=BARK_VOICE if i % 2 else None)
    return samples(model.generate(**inputs, semantic_max_new_tokens=length(i) // 2 + 2))


def _letters_only(head, first):
    """Make a head write ASCII letters, so that unlike tokens decode to unlike texts."""
    kept = head.weight.data[first : first + 26].clone()
    head.weight.data.zero_()[first : first + 26] = kept


def save_moonshine(folder):
    tokenizer = byte_tokenizer(["<s>", "</s>"], bos_token="<s>", eos_token="</s>")
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": FIRST_MARK, "decoder_start_token_id": FIRST_MARK}
    ids |= {"eos_token_id": FIRST_MARK + 1, "pad_token_id": FIRST_MARK + 1}
    config = hf.MoonshineConfig(
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in layers.items()},
        **ids,
        hidden_size=40,
        intermediate_size=48,
        vocab_size=len(tokenizer),
        tie_word_embeddings=False,
    )
    model = randomized(hf.MoonshineForConditionalGeneration(config), encoder_attn__o_proj=3)
    _letters_only(model.proj_out, tokenizer.convert_tokens_to_ids("a"))
    extractor = hf.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    save(folder, model, hf.Wav2Vec2Processor(extractor, tokenizer), max_length=194)


def _moonshine_request(i):
    return {"audio": clip(i, 16_000)}, {"max_new_tokens": length(i), "num_beams": 1}


def moonshine(folder, i, seed):
    processor, model = loaded(folder, "AutoModelForSpeechSeq2Seq")
    inputs = processor(clip(i, 16_000).mono(16_000), sampling_rate=16_000, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=length(i))
    return {"text": processor.decode(tokens[0], skip_special_tokens=True)}


def save_voxtral(folder):
    marks = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 11: "<pad>"}
    marks |= {5: "[AVAILABLE_TOOLS]", 6: "[/AVAILABLE_TOOLS]", 9: "[TOOL_CALLS]"}
    marks |= {7: "[TOOL_RESULTS]", 8: "[/TOOL_RESULTS]", 19: "[TOOL_CONTENT]"}
    marks |= {14: "[PREFIX]", 15: "[MIDDLE]", 16: "[SUFFIX]"}
    marks |= {17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]"}
    marks |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    special = [{"rank": n, "token_str": marks.get(n, f"<SPECIAL_{n}>")} for n in range(40)]
    letters = [base64.b64encode(bytes([n])).decode() for n in range(256)]
    sizes = {"default_vocab_size": 296, "default_num_special_tokens": 40, "num_vocab_tokens": 256}
    mels = {"num_mel_bins": 16, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": sizes | {"pattern": r"\S+|\s+", "version": "v7"},
        "vocab": [{"rank": n, "token_bytes": b, "token_str": None} for n, b in enumerate(letters)],
        "special_tokens": [each | {"is_control": True} for each in special],
        "audio": {"sampling_rate": 16_000, "frame_rate": 12.5, "chunk_length_s": 30.0}
        | {"audio_encoding_config": mels},
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    ears = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 2, "num_mel_bins": 16}
    config = hf.VoxtralConfig(
        audio_config=ears | {"model_type": "voxtral_encoder", "num_attention_heads": 1},
        text_config=hf.LlamaConfig(**DECODER, vocab_size=296),
        audio_token_id=24,
    )
    model = hf.VoxtralForConditionalGeneration(config)
    randomized(model, embed_positions=0.1, multi_modal_projector=2, o_proj=3)
    _letters_only(model.lm_head, 40 + ord("a"))
    extractor = hf.WhisperFeatureExtractor(feature_size=16)
    extractor._processor_class = "VoxtralProcessor"
    save(folder, model, extractor, bos_token_id=1, eos_token_id=2, pad_token_id=11)


def _voxtral_request(i):
    params = {"max_new_tokens": length(i)} | ({"language": "en"} if i % 2 else {})
    return {"audio": clip(i, 16_000, 33 if i % 4 == 1 else 4 + length(i))}, params


def voxtral(folder, i, seed):
    processor, model = loaded(folder, "AutoModelForSpeechSeq2Seq")
    given, params = _voxtral_request(i)
    sound = {"sampling_rate": 16_000, "format": ["wav"], "language": params.get("language")}
    inputs = processor.apply_transcription_request([given["audio"].mono(16_000)], folder, **sound)
    tokens = model.generate(**inputs, max_new_tokens=length(i))[:, inputs.input_ids.shape[1] :]
    return {"text": processor.batch_decode(tokens, skip_special_tokens=True)[0]}


def save_janus(folder):
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    marks |= {"image_token": "<image_placeholder>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = byte_tokenizer([*marks.values()], "<s> $A", **marks)
    template = (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image_placeholder>' }}{% endfor %} {% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    eyes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
    painter = {"num_embeddings": 64, "latent_channels": 32, "base_channels": 32}
    painter |= {"channel_multiplier": [1, 1], "num_res_blocks": 1, "image_token_embed_dim": 32}
    config = hf.JanusConfig(
        text_config=hf.LlamaConfig(**DECODER, vocab_size=len(tokenizer)),
        vision_config=eyes | {"patch_size": 2, "projection_dim": 32, "num_image_tokens": 16},
        vq_config=painter | {"projection_dim": 32},
        image_token_id=FIRST_MARK + 3,
        tie_word_embeddings=False,
    )
    model = randomized(hf.JanusForConditionalGeneration(config))
    _letters_only(model.lm_head, tokenizer.convert_tokens_to_ids("a"))
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels = hf.JanusImageProcessorPil(size={"height": 8, "width": 8}, min_size=2, **colours)
    processor = hf.JanusProcessor(pixels, tokenizer, template, num_image_tokens=16)
    ids = {f"{name}_token_id": FIRST_MARK + at for at, name in enumerate(("bos", "eos", "pad"))}
    image = {"generation_kwargs": {"boi_token_id": FIRST_MARK + 4}, "guidance_scale": 5}
    save(folder, model, processor, **ids, **image)


def _janus_request(i):
    return {"text": text(i)}, {"do_sample": True}


def janus(folder, i, seed):
    processor, model = loaded(folder, "AutoModelForImageTextToText")
    torch.manual_seed(seed)
    prompt = processor.apply_chat_template([turn("user", text(i))], add_generation_prompt=True)
    inputs = processor(text=prompt, generation_mode="image", return_tensors="pt")
    tokens = model.generate(**inputs, generation_mode="image", do_sample=True)
    with torch.no_grad():
        pixels = model.decode_image_tokens(tokens).permute(0, 3, 1, 2)
    # The image processor's torchvision form fails here.
    stock = hf.JanusImageProcessorPil.from_pretrained(folder)
    return {"images": stock.postprocess([*pixels], return_tensors="PIL.Image.Image").pixel_values}


FAMILIES = {
    "musicgen": Family("text-to-audio", save_musicgen, _worded, musicgen),
    "bark": Family("text-to-audio", save_bark, _bark_request, bark),
    "moonshine": Family(SPEECH, save_moonshine, _moonshine_request, moonshine),
    "voxtral": Family(SPEECH, save_voxtral, _voxtral_request, voxtral, media=True),
    "janus": Family("any-to-any", save_janus, _janus_request, janus),
}
