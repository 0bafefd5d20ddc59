"""Times a 64 MiB tensor between two stages, against one copy and Ray's object store."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from omnistage import SyncOrchestrator

from . import tensors
from .programs import ray_program
from .scores import Score, Timed, contest, score

TIMES = 40
COPY, RAY = "one memcpy", "Ray's object store"


def _numbers(round: int) -> list[int]:
    return list(range(round * TIMES, (round + 1) * TIMES))


def _timed(hand_over: Callable[[int], int], round: int) -> Timed:
    began = time.perf_counter()
    return [*map(hand_over, _numbers(round))], (time.perf_counter() - began) / TIMES


def run(repeats: int, device: str) -> list[Score]:
    with ray_program("handoff", device) as ray:
        ray.ask([0])
        took = run_beside(repeats, device, {RAY: lambda round: ray.ask(_numbers(round))})
    return [
        score(f"64 MiB hand-off: {peer}", took[peer], took["omnistage"], target)
        for peer, target in ((COPY, 1 / 1.5), (RAY, 1))
    ]


def run_beside(
    repeats: int, device: str, others: Mapping[str, Callable[[int], Timed]] = {}
) -> dict[str, list[float]]:
    """Time omnistage, a plain copy and the `others`. Return each one's seconds."""

    def stage(name: str, **options: object) -> dict[str, object]:
        return {"type": "function", "call": f"{tensors.__name__}:{name}", **options}

    stages = {
        "give": stage("Giver", init_kwargs={"device": device}),
        "touch": stage("touch", inputs={"tensor": "give.value"}, defaults={"device": device}),
    }
    give = tensors.Giver(device)
    target = torch.empty_like(give(0))

    def copied(number: int) -> int:
        if target.is_cpu:
            target.numpy()[:] = give(number).numpy()
        else:
            target.copy_(give(number))
        return tensors.touch(target, device)

    with SyncOrchestrator({"stages": stages, "outputs": ["touch"]}) as omni:
        ours = partial(_timed, lambda number: omni.generate({"number": number})["touch"].value)
        contenders: dict[str, Any] = {COPY: partial(_timed, copied), **others, "omnistage": ours}
        return contest("64 MiB from stage to stage", contenders, 2 * repeats)
