"""Compares the text stage with llama.cpp at equal bits for each weight: speed, size, perplexity.

llama.cpp is compiled for this CPU. `llama-batched-bench` times it without its server, tokenizer or
sampling, which omnistage's time includes."""

import json
import math
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator
from omnistage.stages.cpus import usable_cpus
from omnistage.workers.model.linear import prepack
from omnistage.workers.model.quantize import Quantizer

from ..llama_cpp import native_program, write_gguf
from ..race import all_at_once
from ..random_text import random_prompts
from .scores import Score, Timed, contest, score

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
# Our `quantization`, llama.cpp's type, and the target for 16 streams.
WIDTHS = [(None, "F16", 1.25), ("int8", "Q8_0", 1.0), ("int4", "Q4_0", 1.0)]
TOKENS = 64  # in each prompt, and in each answer
CONTEXT, CHUNKS = 512, 8  # Perplexity is over the second half of each chunk, as in llama.cpp.
TEXT = "\n".join(topics.values())[:40_000]  # Python's language reference, which every Python has


def _llama_cpp(program: str, *arguments: Any) -> str:
    command = [native_program(program), *map(str, arguments)]
    how: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return str(subprocess.run(command, check=True, text=True, errors="replace", **how).stdout)


def _theirs(weights: Path, streams: int, flash: str, _: int) -> Timed:
    log = _llama_cpp(
        *("llama-batched-bench", "-m", weights, "-t", usable_cpus(), "-c", 4096, "-fa", flash),
        *("-npp", TOKENS, "-ntg", TOKENS, "-npl", streams, "--output-format", "jsonl"),
    )
    (line,) = re.findall(r'\{"n_kv_max".*\}', log)
    figures = json.loads(line)
    return figures["pl"] * figures["tg"], figures["t"]


def _ours(omni: SyncOrchestrator, streams: int, round: int) -> Timed:
    requests = [Request({"prompt": p}) for p in random_prompts(round, [TOKENS] * streams, 40_000)]
    began = time.perf_counter()
    results = all_at_once(omni, requests)
    return sum(len(result["w"].token_ids) for result in results), time.perf_counter() - began


def _their_perplexity(weights: Path, text: Path) -> float:
    sizes = "-c", CONTEXT, "--chunks", CHUNKS, "-t", usable_cpus(), "--no-escape"
    log = _llama_cpp("llama-perplexity", "-m", weights, "-f", text, *sizes)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


@torch.inference_mode()
def _our_perplexity(name: str, quantization: str | None) -> float:
    """A stage gives no log-probabilities of a prompt, so this prepares the model as one does."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    Quantizer(quantization, {}, model.device, model.dtype).quantize(model)
    prepack(model)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids
    losses = []
    for chunk in torch.tensor(tokens[: CONTEXT * CHUNKS]).view(CHUNKS, CONTEXT):
        logits = model(chunk[None], logits_to_keep=CONTEXT // 2).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, chunk[CONTEXT // 2 + 1 :]))
    return math.exp(torch.stack(losses).mean())


def _serving(name: str, quantization: str | None) -> SyncOrchestrator:
    stage = {"type": "text", "model": name, "device": "cpu", "quantization": quantization}
    options = {"prefix_reuse": False, "defaults": {"max_tokens": TOKENS, "ignore_eos": True}}
    return SyncOrchestrator({"stages": {"w": stage | options}})


def _describe(work: str, who: str, size: int, perplexity: float) -> None:
    print(f"| {work} | {who}: {size / 1e6:.0f} MB of weights, perplexity {perplexity:.3f} | | | |")


def _race_model(name: str, folder: Path, repeats: int) -> list[Score]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    write_gguf(model, AutoTokenizer.from_pretrained(name), whole := folder / "whole.gguf")
    del model
    (text := folder / "text.txt").write_text(TEXT)
    scores, title = [], name.split("/")[1].removesuffix("-Instruct")
    for quantization, kind, target in WIDTHS:
        _llama_cpp("llama-quantize", whole, weights := folder / "narrow.gguf", kind)
        work = f"{title}, {quantization or '16 bits'}"
        with _serving(name, quantization) as omni:
            size = omni.health()["w"][0].ranks[0].weight_bytes
            for streams, goal in ((1, 0.8), (16, target)):
                peers = {
                    f"llama.cpp {kind}, flash attention {flash}": partial(
                        _theirs, weights, streams, flash
                    )
                    for flash in ("on", "off")
                }
                own = f"{work}, {streams} at once"
                took = contest(own, peers | {"omnistage": partial(_ours, omni, streams)}, repeats)
                quickest = min((took[peer] for peer in peers), key=sum)
                scores.append(score(f"{own}: llama.cpp {kind}", quickest, took["omnistage"], goal))
        theirs, ours = _their_perplexity(weights, text), _our_perplexity(name, quantization)
        _describe(work, f"llama.cpp {kind}", weights.stat().st_size, theirs)
        _describe(work, "omnistage", size, ours)
        if quantization:
            scores.append(
                score(f"{work}, perplexity: llama.cpp {kind}", [theirs], [ours], 1 / 1.02)
            )
    return scores


def run(repeats: int, device: str) -> list[Score]:
    if device != "cpu":
        print("| SmolLM2 against llama.cpp | skipped: the peer is compiled for the CPU | | | |")
        return []
    with tempfile.TemporaryDirectory() as folder:
        return [each for name in MODELS for each in _race_model(name, Path(folder), repeats)]


def run_fp8(repeats: int, device: str) -> list[Score]:
    """llama.cpp has no such type, so the peer is our own default."""
    with ExitStack() as stack:
        stages = {kind: stack.enter_context(_serving(MODELS[0], kind)) for kind in (None, "fp8")}
        for streams in (1, 16):
            racing = {
                f"omnistage, {kind or '16 bits'}": partial(_ours, omni, streams)
                for kind, omni in stages.items()
            }
            contest(f"SmolLM2-135M, {streams} at once", racing, repeats)
        size = stages["fp8"].health()["w"][0].ranks[0].weight_bytes
    _describe("SmolLM2-135M, fp8", "omnistage", size, _our_perplexity(MODELS[0], "fp8"))
    return []
