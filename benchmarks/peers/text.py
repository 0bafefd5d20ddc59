"""Compares the text stage with transformers' continuous batching and llama.cpp, in float32."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import uvloop
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from omnistage.stages.cpus import usable_cpus

from ..llama_cpp import native_program, write_gguf
from ..race import served_answers, text_stage
from ..text import MODEL, mixed_requests
from .client import Route
from .programs import Program, free_port
from .scores import Score, Timed, best, contest, score

WORK = "Text, 16 mixed requests"
Work = list[tuple[list[int], int]]  # each prompt, and how many tokens it asks for
Writer = Callable[[Work], list[list[int]]]


@contextmanager
def continuous_batching(
    model: Any, page: int, batch_tokens: int, cache_tokens: int = 8192
) -> Iterator[Writer]:
    """Start transformers' continuous batching. By default, its cache would take most memory."""
    config = ContinuousBatchingConfig(
        page_size=page,
        num_blocks=cache_tokens // page,
        max_batch_tokens=batch_tokens,
        allow_block_sharing=False,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)

    def write(work: Work) -> list[list[int]]:
        ids = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in work]
        results = (manager.get_result(timeout=600) for _ in work)
        made = {result.request_id: result.generated_tokens for result in results}
        return [made[id] for id in ids]

    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=config
    ) as manager:
        yield write


@contextmanager
def _llama_cpp(weights: Path, device: str, flash: str, unified: bool) -> Iterator[Writer]:
    def body(request: tuple[list[int], int]) -> Any:
        fixed = {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False, "return_tokens": True}
        return {"prompt": request[0], "n_predict": request[1], "ignore_eos": True} | fixed

    async def write(work: Work) -> list[list[int]]:
        return [*await asyncio.gather(*map(route.once, work))]

    route = Route(free_port(), "/completion", body, lambda got: got["tokens"])
    with Program(
        *(
            native_program("llama-server"),
            "--model",
            weights,
            "--offline",
            "--threads",
            usable_cpus(),
        ),
        *("--host", "127.0.0.1", "--port", route.port, "--parallel", 16, "--ctx-size", 8192),
        *("--cache-type-k", "f32", "--cache-type-v", "f32", "--cache-ram", 0),
        *("--flash-attn", flash, "--kv-unified" if unified else "--no-kv-unified"),
        *("--gpu-layers", 0 if device == "cpu" else "all", "--threads-http", 18),
    ) as server:
        server.until(partial(route.attempt, ([1], 1)))
        yield lambda work: uvloop.run(write(work))


@contextmanager
def _omnistage(device: str) -> Iterator[Writer]:
    with text_stage(MODEL, device, "float32", defaults={"ignore_eos": True}) as omni:
        yield partial(served_answers, omni)


def run(repeats: int, device: str) -> list[Score]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts, counts = mixed_requests(0, 16, (40, 200), (8, 64))
    work = list(zip(tokenizer(prompts).input_ids, counts, strict=True))

    def timed(write: Writer, _: int) -> Timed:
        began = time.perf_counter()
        return write(work), time.perf_counter() - began

    def tuned(settings: dict[str, Any]) -> str:
        trials = {}
        for name, start in settings.items():
            with start() as write:
                write([(prompt[:8], 2) for prompt, _ in work])
                trials[name] = timed(write, 0)[1]
        return best(WORK, trials)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_gguf(model, tokenizer, weights := Path(folder, "model.gguf"))
        model.to(device)
        continuous = {
            f"transformers, {n} tokens a step": partial(continuous_batching, model, 32, n)
            for n in (128, 256, 512)
        }
        llama_cpp = {
            f"llama.cpp, flash attention {flash}{', one KV buffer' * unified}": partial(
                _llama_cpp, weights, device, flash, unified
            )
            for flash in ("on", "off")
            for unified in (False, True)
        }
        peers = [tuned(continuous), tuned(llama_cpp)]
        writers = {name: stack.enter_context((continuous | llama_cpp)[name]()) for name in peers}
        writers["omnistage"] = stack.enter_context(_omnistage(device))
        took = contest(WORK, {name: partial(timed, w) for name, w in writers.items()}, repeats)
    return [
        score(f"{WORK}: {name.partition(',')[0]}", took[name], took["omnistage"], target)
        for name, target in zip(peers, (1.4, 1), strict=True)
    ]
