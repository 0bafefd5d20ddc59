"""Compares step batching with static and dynamic batches, on mixed step counts."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median, quantiles
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from omnistage import SyncOrchestrator
from omnistage.orchestrator.config.loading import SHIPPED
from training.landscapes import KINDS, caption

from .dynamic import DynamicBatcher, Job
from .race import race, same_pictures

STEPS = (5, 10, 20, 30)
LOAD = 0.7  # of the best dynamic batcher's throughput at saturation
PAINTER = str(SHIPPED / "painter")
PAINTER_DEFAULTS = {"height": 64, "width": 64, "max_sequence_length": 8}

Server = Callable[[Job], Any]


@dataclass
class Model:
    """A model, and the load with which it is timed."""

    title: str
    source: str
    defaults: dict[str, Any]
    prompted: bool
    requests: int  # in a round
    clients: int  # at saturation; each sends its next request when its last one ends


def run_painter(repeats: int, device: str) -> None:
    _run(Model("Toy", PAINTER, PAINTER_DEFAULTS, True, 256, 32), repeats, device)


def run_ddpm(repeats: int, device: str) -> None:
    _run(Model("DDPM", "google/ddpm-cifar10-32", {}, False, 32, 16), repeats, device)


def _prompt(job: Job) -> str:
    return caption(*KINDS[job.seed % len(KINDS)])


def _run(model: Model, repeats: int, device: str) -> None:
    pipe = DiffusionPipeline.from_pretrained(model.source, revision="main").to(device)
    pipe.set_progress_bar_config(disable=True)

    def batch(jobs: list[Job]) -> list[Any]:
        given = {"prompt": [*map(_prompt, jobs)]} if model.prompted else {"batch_size": len(jobs)}
        generators = [torch.Generator().manual_seed(job.seed) for job in jobs]
        options = model.defaults | given | {"num_inference_steps": jobs[0].steps}
        return list(pipe(**options, generator=generators).images)

    def served(job: Job) -> Any:
        inputs = {"prompt": _prompt(job)} if model.prompted else {}
        params = {"p": {"num_inference_steps": job.steps}}
        return omni.generate(inputs, seed=job.seed, params=params)["p"].images[0]

    def work(round: int) -> list[Job]:
        count = model.requests if round else 2 * len(STEPS)
        jobs = [Job(STEPS[i % len(STEPS)], round * count + i) for i in range(count)]
        random.Random(round).shuffle(jobs)
        return jobs

    def static(round: int) -> list[Any]:
        """Sort all the work, known beforehand, into full batches of the best size."""
        jobs = work(round)
        images: dict[Job, Any] = {}
        for steps in STEPS:
            group = [job for job in jobs if job.steps == steps]
            for start in range(0, len(group), size):
                part = group[start : start + size]
                images.update(zip(part, batch(part), strict=True))
        return [images[job] for job in jobs]

    def in_turn(server: Server, round: int) -> list[Any]:
        return [server(Job(steps, round)) for steps in STEPS * (model.requests // 32)]

    def saturated(server: Server, round: int) -> list[Any]:
        """Send a round's requests from a fixed number of clients, and note the throughput."""
        began = time.perf_counter()
        with ThreadPoolExecutor(model.clients) as clients:
            images = list(clients.map(server, work(round)))
        if round:
            rates.setdefault(server, []).append(len(images) / (time.perf_counter() - began))
        return images

    def arriving(server: Server, round: int) -> tuple[list[Any], list[float]]:
        """Send requests at Poisson times. Return their pictures and their latencies."""

        def timed(job: Job, due: float) -> tuple[Any, float]:
            return server(job), time.perf_counter() - due

        jobs = work(round)[: model.requests // 2]
        gaps, due, futures = random.Random(round), time.perf_counter(), []
        with ThreadPoolExecutor(len(jobs)) as clients:
            for job in jobs:
                due += gaps.expovariate(rate)
                time.sleep(max(0, due - time.perf_counter()))
                futures.append(clients.submit(timed, job, due))
        return [each.result()[0] for each in futures], [each.result()[1] for each in futures]

    rates: dict[Server, list[float]] = {}
    size = _best_size(batch, model.requests // len(STEPS))
    stage = {"type": "diffusion", "model": model.source, "defaults": model.defaults}
    with (
        SyncOrchestrator({"stages": {"p": stage | {"device": device, "dtype": "float32"}}}) as omni,
        DynamicBatcher(batch, model.clients, by_steps=False) as in_order,
        DynamicBatcher(batch, size, by_steps=True) as by_steps,
    ):
        servers: dict[str, Server] = {
            "dynamic batches, by step count": by_steps,
            "dynamic batches, in order": in_order,
            "omnistage": served,
        }
        stock_alone = partial(in_turn, lambda job: batch([job])[0])
        alone = {"the stock pipeline": stock_alone, "omnistage": partial(in_turn, served)}
        race(f"{model.title}, one request at a time", dict(alone), same_pictures, repeats)

        contenders = {f"perfect static batches of {size}": static}
        contenders |= {name: partial(saturated, server) for name, server in servers.items()}
        race(
            f"{model.title}, backlog of {model.requests}", dict(contenders), same_pictures, repeats
        )

        rate = LOAD * max(median(rates[in_order]), median(rates[by_steps]))
        outputs = race(
            f"{model.title}, median latency at {rate:.2f}/s",
            {name: partial(arriving, server) for name, server in servers.items()},
            lambda a, b: same_pictures(a[0], b[0]),
            repeats,
            measure=lambda output: median(output[1]),
        )
        for name, rounds in outputs.items():
            slow = quantiles([each for _, latencies in rounds for each in latencies], n=20)[-1]
            print(f"| {model.title}, 95th percentile | {name} | {slow:.3f} | | |")
        print(f"| {model.title} | omnistage: {omni.health()['p'][0].reason} | | | |")


def _best_size(batch: Callable[[list[Job]], Any], most: int) -> int:
    """Return the batch size with the lowest measured time for each picture."""
    costs: dict[int, float] = {}
    for size in [size for size in (4, 8, 16, 32) if size <= most] * 3:
        began = time.perf_counter()
        batch([Job(STEPS[1], seed) for seed in range(size)])
        costs[size] = min(costs.get(size, np.inf), (time.perf_counter() - began) / size)
    return min(costs, key=costs.__getitem__)
