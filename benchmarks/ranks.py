"""Compares the embedded painter on two ranks and on one. On a CPU, a core stands for a device."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from omnistage import Request, SyncOrchestrator
from omnistage.orchestrator.config.loading import SHIPPED

from .race import all_at_once, race, same_pictures

MODES = ("data", "ulysses", "ring", "tensor", "pipeline", "hsdp")
WORK = {  # requests, and each one's side in pixels
    "The toy, 16 pictures of 64 px": (16, 64),
    "The toy, one picture of 384 px": (1, 384),
}


def run(repeats: int, device: str) -> None:
    defaults = {"num_inference_steps": 10, "max_sequence_length": 16, "height": 64, "width": 64}
    stage = {"type": "diffusion", "model": str(SHIPPED / "painter"), "defaults": defaults}
    own = {"device": device, "threads": 1, "rows_per_step": 16}
    variants: dict[str, dict[str, Any]] = {"one rank": {}, "two replicas": {"replicas": 2}}
    if device != "cpu":
        variants["two replicas"]["per_replica"] = [{"devices": 0}, {"devices": 1}]
    variants |= {f"`{mode}: 2`": {"parallel": {mode: 2}} for mode in MODES}

    def paint(omni: SyncOrchestrator, count: int, side: int, round: int) -> list[Any]:
        size = {"p": {"height": side, "width": side}}
        requests = [Request("night sky over sea", 100 * round + i, size) for i in range(count)]
        return [result["p"].images[0] for result in all_at_once(omni, requests)]

    with ExitStack() as stack:
        running = {
            name: stack.enter_context(SyncOrchestrator({"stages": {"p": stage | own | options}}))
            for name, options in variants.items()
        }
        for work, shape in WORK.items():
            contenders = {name: partial(paint, omni, *shape) for name, omni in running.items()}
            race(work, {**contenders}, same_pictures, repeats)
        for name, omni in running.items():
            held = max(rank.weight_bytes for rank in omni.health()["p"][0].ranks)
            print(f"| Weights on the fullest rank | {name} | {held / 1e6:.1f} MB | | |")
