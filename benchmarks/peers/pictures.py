"""Text to image over HTTP, with mixed lengths and step counts, under Poisson arrivals."""

import asyncio
import base64
import io
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import Any

import uvloop
from PIL import Image

from ..race import same_pictures
from ..steps import LOAD, PAINTER, PAINTER_DEFAULTS, STEPS
from ..text import MODEL, mixed_requests
from .client import Route
from .models import Job
from .programs import Program, free_port, module, omnistage_server, ray_program
from .scores import Score, Timed, best, contest, score

REQUESTS = 32  # for latency, and the most that any contender batches
FLOOD = 3 * REQUESTS  # for throughput, so that the ramp up and down count for little
OVERLOAD = 4  # times the best peer's throughput
WORK = "Text to image"
Server = tuple[Program, Route]
Answers = list[dict[str, str]]


def _jobs(round: int, count: int = REQUESTS) -> list[Job]:
    """Return a round's requests. Prompts of 8-48 tokens ask for 8-32 more."""
    rng = random.Random(round)
    requests = rng.sample(
        [*zip(*mixed_requests(round, count, (8, 48), (8, 32)), strict=True)], count
    )
    steps = rng.sample(STEPS * (count // len(STEPS)), count)
    return [
        {"prompt": prompt, "tokens": tokens, "steps": steps[i], "seed": round * count + i}
        for i, (prompt, tokens) in enumerate(requests)
    ]


@contextmanager
def _ray(device: str, batch: int, replicas: int) -> Iterator[Server]:
    route = Route(free_port(), "/")
    with ray_program("pictures", device, route.port, batch, replicas) as server:
        yield _warm(server, route)


@contextmanager
def _litserve(device: str, batch: int, workers: int) -> Iterator[Server]:
    route = Route(free_port(), "/predict")
    with Program(*module("on_litserve"), device, route.port, batch, workers, polls=True) as server:
        yield _warm(server, route)


@contextmanager
def _omnistage(device: str) -> Iterator[Server]:
    def body(job: Job) -> Any:
        params = {
            "w": {"max_tokens": job["tokens"]},
            "p": {"num_inference_steps": job["steps"]},
        }
        return {"inputs": job["prompt"], "seed": job["seed"], "params": params}

    def read(got: Any) -> Any:
        outputs = got["outputs"]
        return {"text": outputs["w"]["text"], "png": outputs["p"]["images"][0]["$image"]}

    writer = {"type": "text", "model": MODEL, "prefix_reuse": False}
    writer["defaults"] = {"raw": True, "ignore_eos": True}
    painter = {"type": "diffusion", "model": PAINTER, "inputs": {"prompt": "w.text"}}
    painter["defaults"] = PAINTER_DEFAULTS
    both = {"device": device, "dtype": "float32", "max_batch_size": REQUESTS}
    route = Route(free_port(), "/v1/generate", body, read)
    with omnistage_server({"stages": {"w": writer | both, "p": painter | both}}, route.port) as own:
        yield _warm(own, route)


def _warm(server: Program, route: Route) -> Server:
    server.until(partial(route.attempt, _jobs(0)[0]))
    _arriving((server, route), _jobs(0, 8), 100, 0)
    return server, route


def _arriving(
    server: Server, jobs: list[Job], rate: float, round: int
) -> tuple[Answers, list[float], float]:
    """Send jobs at Poisson times. Return the answers, their latencies and the total seconds."""
    program, route = server

    async def timed(job: Job, due: float) -> tuple[dict[str, str], float]:
        await asyncio.sleep(due - time.perf_counter())
        return await route.once(job), time.perf_counter() - due

    async def send() -> tuple[Answers, list[float], float]:
        gaps, began = random.Random(round), time.perf_counter()
        due, sent = began, []
        for job in jobs:
            sent.append(timed(job, due))
            due += gaps.expovariate(rate)
        # A peer that has broken while it was stopped between its turns never answers.
        answered = await asyncio.wait_for(asyncio.gather(*sent), 600)
        answers, latencies = zip(*answered, strict=True)
        return list(answers), list(latencies), time.perf_counter() - began

    with program.turn():
        return uvloop.run(send())


def _same(theirs: Answers, ours: Answers) -> bool:
    def pictures(answers: Answers) -> list[Any]:
        files = (base64.b64decode(each["png"].partition(",")[2]) for each in answers)
        return [Image.open(io.BytesIO(file)) for file in files]

    texts = [[each["text"].strip() for each in answers] for answers in (theirs, ours)]
    return texts[0] == texts[1] and same_pictures(pictures(theirs), pictures(ours))


def _tuned(settings: dict[str, Any]) -> tuple[str, float]:
    """Try each of a peer's settings. Return the fastest one's name and seconds for a request."""
    trials = {}
    for name, start in settings.items():
        with start() as server:
            trials[name] = _arriving(server, _jobs(0, 2 * REQUESTS), 1000, 0)[2] / (2 * REQUESTS)
    return (name := best(WORK, trials)), trials[name]


def run(repeats: int, device: str) -> list[Score]:
    layouts = {0: "a deployment for each model", 1: "one worker", 2: "two workers"}

    def settings(name: str, start: Any, *choices: tuple[int, int]) -> dict[str, Any]:
        return {
            f"{name}, {layouts[count]}, batches of {batch}": partial(start, device, batch, count)
            for batch, count in choices
        }

    rays = settings("Ray Serve", _ray, (16, 0), (16, 2), (32, 1))
    lits = settings("LitServe", _litserve, (16, 2), (32, 2), (32, 1))
    tuned = dict(map(_tuned, (rays, lits)))
    with ExitStack() as stack:
        servers = {name: stack.enter_context((rays | lits)[name]()) for name in tuned}
        servers["omnistage serve"] = stack.enter_context(_omnistage(device))

        def timed(title: str, count: int, rate: float, figure: Callable[..., float]) -> Any:
            def take(server: Server, round: int) -> Timed:
                jobs = _jobs(round, count if round else len(STEPS))
                answers, *times = _arriving(server, jobs, rate, round)
                return answers, figure(*times)

            contenders = {name: partial(take, server) for name, server in servers.items()}
            return contest(f"{WORK}, {title} at {rate:.2f}/s", contenders, repeats, _same)

        each = timed("each", FLOOD, OVERLOAD / min(tuned.values()), lambda _, whole: whole / FLOOD)
        fastest = min(tuned, key=lambda name: median(each[name]))
        rate = LOAD / median(each[fastest])
        waits = timed("median latency", REQUESTS, rate, lambda latencies, _: median(latencies))
    return [
        score(f"{WORK}, {what}: {name.partition(',')[0]}", took[name], took["omnistage serve"], aim)
        for what, took, aim in (("throughput", each, 1.75), ("median latency", waits, 2))
        for name in tuned
    ]
