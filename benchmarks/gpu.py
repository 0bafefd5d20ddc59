"""`make bench-gpu`: speed-ups over stock transformers and diffusers, with random weights.

Each case runs in a process of its own, so that one which fails, or runs out of memory or time,
loses no other. On a CPU the same code runs on tiny models, and its figures mean nothing.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

TOTAL_SECONDS = 430  # within the Makefile's GPU_SECONDS


def run_text(repeats: int, device: str) -> None:
    """Time the text stage against padded `generate`, on a Qwen3 with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    from .race import race, served_answers, text_stage
    from .random_text import all_greedy, padded_answers, random_prompts, save_random_model

    title, layers, width, words = ("Qwen3-0.6B", 28, 1024, 151_936)
    if device == "cpu":
        title, layers, width, words = ("Tiny Qwen3", 2, 64, 512)
    config = Qwen3Config(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
        tie_word_embeddings=True,
    )

    with tempfile.TemporaryDirectory() as folder:
        save_random_model(config, folder, torch.bfloat16, device)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        with text_stage(folder, device, "bfloat16") as omni:
            prompts = random_prompts(0, [200 - 10 * i for i in range(16)], words)
            mixed = [(prompt, 128 - 8 * (7 * i % 16)) for i, prompt in enumerate(prompts)]
            for label, work in (("16 mixed requests", mixed), ("one request", mixed[:1])):
                contenders: dict[str, Any] = {
                    "padded generate": lambda _, work=work: padded_answers(model, work),
                    "omnistage": lambda _, work=work: served_answers(omni, work),
                }
                race(f"{title}, {label}", contenders, partial(all_greedy, model, work), repeats)
            print(f"| {title} | omnistage's mode: {omni.health()['w'][0].mode} | | | |")


def run_streams(repeats: int, device: str) -> None:
    """Time 64 streams against transformers' continuous batching, on a Llama with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from .peers.text import continuous_batching
    from .race import race, served_answers, text_stage
    from .random_text import all_greedy, random_prompts, save_random_model

    title, layers, width, words, tokens = ("Llama-3.2-1B", 16, 2048, 128_256, 128)
    if device == "cpu":
        title, layers, width, words, tokens = ("Tiny Llama", 1, 64, 512, 4)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    work = [(prompt, tokens) for prompt in random_prompts(0, [tokens] * 64, words)]

    with tempfile.TemporaryDirectory() as folder:
        save_random_model(config, folder, torch.bfloat16, device)
        load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.bfloat16)
        stock, peer = load().to(device), load().to(device)  # The peer's attention is replaced.
        with (
            text_stage(folder, device, "bfloat16", max_batch_size=64) as omni,
            continuous_batching(peer, 256, 2048, cache_tokens=64 * 512) as write,
        ):
            contenders: dict[str, Any] = {
                "transformers' continuous batching": lambda _: write(work),
                "omnistage": lambda _: served_answers(omni, work),
            }
            race(f"{title}, 64 streams", contenders, partial(all_greedy, stock, work), repeats)


def run_diffusion(name: str, repeats: int, device: str) -> None:
    """Run a case of large.py, or on a CPU a small stand-in for it."""
    import torch

    from . import large
    from .real_sizes import PAINTER

    case = {"sd15": large.SD15, "sdxl": large.SDXL, "flux": large.FLUX}[name]
    if device == "cpu":
        save = partial(shutil.copytree, PAINTER, dirs_exist_ok=True)
        small = {"height": 16, "width": 16, "num_inference_steps": 2, "max_sequence_length": 8}
        case = large.Case(f"Toy for {case.title}", save, case.dtype, small, 3, case.one_batch_fits)
    elif name == "flux" and torch.cuda.mem_get_info()[0] < 74 * 2**30:
        print(f"| {case.title} | skipped: needs 74 GiB of free GPU memory | | | |")
        return
    large.run(case, repeats, device)


# The most important first, each with the most seconds that it may take.
CASES: dict[str, tuple[Callable[[int, str], None], float]] = {
    "sd15": (partial(run_diffusion, "sd15"), 180),
    "text": (run_text, 150),
    "streams": (run_streams, 120),
    "sdxl": (partial(run_diffusion, "sdxl"), 240),
    "flux": (partial(run_diffusion, "flux"), TOTAL_SECONDS),
}


def _run_apart(arguments: list[str], seconds: float) -> str:
    """Run one case in a new process. Return what went wrong, or an empty string."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", *arguments]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return f"failed with status {process.returncode}" if process.wait(seconds) else ""
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--here", choices=CASES, help="run one case in this process")
    args = parser.parse_args()
    if args.here:
        CASES[args.here][0](args.repeats, args.device)
        return 0

    from .race import HEADING

    print(HEADING)
    deadline, status = time.monotonic() + TOTAL_SECONDS, 0
    for name in args.only:
        seconds = max(0, min(CASES[name][1], deadline - time.monotonic()))
        flags = [f"--here={name}", f"--repeats={args.repeats}", f"--device={args.device}"]
        if problem := _run_apart(flags, seconds):
            print(f"| {name} | {problem} | | | |")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
