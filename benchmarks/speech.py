"""Times a CSM of 100M random parameters: 8 requests of unlike lengths, and the first audio."""

import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from omnistage import Chunk, Request, SyncOrchestrator

from .race import all_at_once, race

FRAMES = (25, 32, 39, 46, 53, 60, 67, 75)  # 2 to 6 s of sound.
TEXTS = [" ".join(f"w{7 * at + n}" for n in range(frames // 4)) for at, frames in enumerate(FRAMES)]


def save_model(folder: str) -> None:
    """Save a CSM with the published one's 32 codebooks and its proportions, but narrower."""
    codec = {"hidden_size": 128, "intermediate_size": 512, "upsample_groups": 128}
    codec |= {"codebook_dim": 32, "vector_quantization_hidden_dimension": 32, "num_filters": 16}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    depth = {"hidden_size": 256, "intermediate_size": 1024, "backbone_hidden_size": 512}
    config = hf.CsmConfig(
        **{"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, **heads},
        text_vocab_size=256,
        bos_token_id=0,
        pad_token_id=1,
        audio_token_id=2,
        audio_eos_token_id=3,
        vocab_size=2048,
        codebook_pad_token_id=2047,
        depth_decoder_config=depth | heads | {"vocab_size": 2048},
        codec_config=hf.MimiConfig(**codec, num_hidden_layers=2),
    )
    torch.manual_seed(0)
    model = hf.CsmForConditionalGeneration(config)
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):  # A codebook starts as zeros.
            buffer.normal_()
    for each in (model, model.depth_decoder):
        each.generation_config.update(do_sample=True, temperature=0.9, top_k=50)
    model.save_pretrained(folder)
    vocabulary = {"[0]": 0, "<pad>": 1, "<|AUDIO|>": 2, "<|audio_eos|>": 3}
    words = Tokenizer(models.WordLevel(vocabulary | {f"w{n}": n + 4 for n in range(252)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_tokens(["[0]"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    hf.CsmProcessor(hf.EncodecFeatureExtractor(), tokenizer).save_pretrained(folder)


def request(at: int) -> dict[str, Any]:
    return {"text": TEXTS[at], "max_new_tokens": FRAMES[at], "seed": at}


def _stock(folder: str, device: str) -> tuple[Callable[[int], Any], Callable[[int], Any]]:
    """Return stock's two ways: one request at a time, and one batch that has them all at once."""
    model: Any = hf.CsmForConditionalGeneration.from_pretrained(folder).to(device)
    processor = hf.AutoProcessor.from_pretrained(folder)

    def generate(texts: list[str], **arguments: Any) -> Any:
        inputs = processor([f"[0]{text}" for text in texts], padding=True).to(device)
        return model.generate(**inputs, **arguments)

    def one_at_a_time(_round: int) -> list[Any]:
        clips = []
        for at, (text, frames) in enumerate(zip(TEXTS, FRAMES, strict=True)):
            torch.manual_seed(at)
            clips += generate([text], max_new_tokens=frames, output_audio=True)
        return [clip.cpu().numpy() for clip in clips]

    @torch.no_grad()
    def static_batch(_round: int) -> list[int]:
        """Its rows share one generator, so only the clips' lengths can be compared."""
        codes = generate(TEXTS, max_new_tokens=max(FRAMES)).mT
        kept = (codes[at : at + 1, :, :frames] for at, frames in enumerate(FRAMES))
        return [model.codec_model.decode(each).audio_values.shape[-1] for each in kept]

    return one_at_a_time, static_batch


def _same(expected: list[Any], got: list[Any]) -> bool:
    """Rounding may flip one of the 12,704 draws, and the rest of that clip then differs."""
    if isinstance(got[0], int):
        return [*map(len, expected)] == got
    pairs = zip(expected, got, strict=True)
    return sum(np.abs(a - b).max() <= 1e-4 * np.abs(a).max() for a, b in pairs) >= len(got) - 1


def _streamed(omni: SyncOrchestrator) -> tuple[float, float]:
    """Return the seconds to the first audio of a middling request, and to its end."""
    began = time.perf_counter()
    with omni.stream(request(len(FRAMES) // 2)) as events:
        arrivals = [time.perf_counter() for event in events if isinstance(event, Chunk)]
    return arrivals[0] - began, time.perf_counter() - began


def run(repeats: int, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        alone, static = _stock(folder, device)
        stage = {"type": "task", "model": folder, "device": device}
        with SyncOrchestrator({"stages": {"t": stage}}) as omni:

            def served(_round: int) -> list[Any]:
                results = all_at_once(omni, [Request(request(at)) for at in range(len(FRAMES))])
                return [result["t"].audio.samples for result in results]

            contenders = {"one at a time": alone, "a static batch": static, "omnistage": served}
            race("CSM, 8 requests", contenders, _same, repeats)
            times = [_streamed(omni) for _ in range(repeats)]
    for name, each in zip(("first audio", "whole clip"), zip(*times, strict=True), strict=True):
        print(f"| CSM, one streamed request | {name} | {median(each):.3g} | | |")
