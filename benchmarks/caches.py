"""Compares each step cache with no cache, on the embedded painter at 30 steps."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from omnistage import Request, SyncOrchestrator
from training.landscapes import KINDS, caption
from training.pixel_check import read

from .race import all_at_once, race
from .steps import PAINTER, PAINTER_DEFAULTS

PICTURES = 2 * len(KINDS)
CACHES: dict[str, dict[str, Any] | None] = {
    "no cache": None,
    "first_block": {"type": "first_block", "threshold": 0.2},
    "mag": {"type": "mag", "threshold": 0.2},
    "taylorseer, lite": {"type": "taylorseer", "cache_interval": 4, "use_lite_mode": True},
    "tea": {"type": "tea", "rel_l1_thresh": 0.2},
    "db": {"type": "db", "threshold": 0.2, "warmup_steps": 3},
}


def run(repeats: int, device: str) -> None:
    def paint(omni: SyncOrchestrator, round: int) -> list[Any]:
        seeds = range(round * PICTURES, (round + 1) * PICTURES)
        return all_at_once(omni, [Request(caption(*KINDS[s % len(KINDS)]), s) for s in seeds])

    stage = {"type": "diffusion", "model": PAINTER, "device": device, "dtype": "float32"}
    common = {
        "defaults": PAINTER_DEFAULTS | {"num_inference_steps": 30},
        "warmup": caption(*KINDS[0]),
    }
    with ExitStack() as stack:
        contenders = {}
        for name, cache in CACHES.items():
            omni = SyncOrchestrator({"stages": {"p": stage | common | {"cache": cache}}})
            contenders[name] = partial(paint, stack.enter_context(omni))
        work = f"Toy, {PICTURES} pictures of 30 steps"
        outputs = race(work, dict(contenders), lambda *_: True, repeats)  # quality is below

    print("\n| Cache | Blocks skipped | Pixel check | PSNR, dB (worst) |\n|---|---|---|---|")
    results = {
        name: [each for round in rounds for each in round] for name, rounds in outputs.items()
    }
    plain = np.array([result["p"].images[0] for result in results["no cache"]], float)
    for name, own in results.items():
        images = [result["p"].images[0] for result in own]
        right = np.mean([read(image) == KINDS[i % len(KINDS)] for i, image in enumerate(images)])
        skipped = psnr = ""
        if CACHES[name]:
            counts = [result.stats["p"].counts for result in own]
            spared, ran = (sum(c[key] for c in counts) for key in ("blocks_skipped", "blocks_run"))
            errors = np.square(np.array(images, float) - plain).mean(axis=(1, 2, 3))
            decibels = 10 * np.log10(255**2 / errors)
            skipped = f"{spared / (spared + ran):.0%}"
            psnr = f"{decibels.mean():.1f} ({decibels.min():.1f})"
        print(f"| {name} | {skipped} | {right:.0%} | {psnr} |")
