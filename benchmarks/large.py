"""Models of real size with dummy weights on a GPU, against a script that calls one at a time."""

import tempfile
from typing import Any

import numpy as np
import torch

from omnistage import Request, SyncOrchestrator
from omnistage.orchestrator.config import load_config
from omnistage.stages.diffusion import DiffusionOptions
from omnistage.workers.diffusion.loading import load_pipe
from training.landscapes import KINDS, caption

from .race import all_at_once, race
from .real_sizes import save_configs

REQUESTS = 16


def run_sd15(repeats: int, device: str) -> None:
    _run("sd15", "SD 1.5", "float16", 512, 30, repeats, device)


def run_flux(repeats: int, device: str) -> None:
    """Both contenders' weights, 63 GiB, are on the GPU at once."""
    _run("flux", "FLUX.1-dev", "bfloat16", 1024, 8, repeats, device)


def _run(
    name: str, title: str, dtype: str, side: int, steps: int, repeats: int, device: str
) -> None:
    if device == "cpu":
        raise SystemExit(f"{name} needs a GPU: add --device cuda")
    defaults = {"height": side, "width": side, "num_inference_steps": steps}

    def work(round: int) -> list[tuple[str, int]]:
        count = REQUESTS if round else 3
        return [(caption(*KINDS[i]), round * REQUESTS + i) for i in range(count)]

    def scripted(round: int) -> list[Any]:
        return [
            pipe(prompt, generator=torch.Generator().manual_seed(seed), **defaults).images[0]
            for prompt, seed in work(round)
        ]

    def served(round: int) -> list[Any]:
        results = all_at_once(omni, [Request(*each) for each in work(round)])
        return [result["p"].images[0] for result in results]

    def close(expected: list[Any], got: list[Any]) -> bool:
        """Half precision rounds differently in a batch. Another seed's picture is the yardstick."""
        a, b = np.array(expected, float), np.array(got, float)
        gaps.append((np.abs(a - b).mean(), np.abs(a - np.roll(a, 1, axis=0)).mean()))
        return bool(gaps[-1][0] < gaps[-1][1] / 10)

    gaps: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        save_configs(name, folder)
        stage = {"type": "diffusion", "model": folder, "load_format": "dummy", "defaults": defaults}
        config = {"stages": {"p": stage | {"device": device, "dtype": dtype}}}
        options = load_config(config).stages["p"]
        assert isinstance(options, DiffusionOptions)
        with SyncOrchestrator(config) as omni:
            pipe = load_pipe(options, getattr(torch, dtype), torch.device(device), {})
            pipe.set_progress_bar_config(disable=True)
            label = f"{title}, {side} px, {steps} steps, {REQUESTS} requests"
            race(label, {"plain script": scripted, "omnistage": served}, close, repeats)
            own, other = np.mean(gaps, axis=0)
            notes = (
                f"pixels differ by {own:.2f} of 255 on average, and by {other:.1f} between seeds"
            )
            print(f"| {title} | {omni.health()['p'][0].reason}; {notes} | | | |")
