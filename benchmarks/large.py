"""Compares models of real size, with dummy weights on a GPU, against stock diffusers."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from omnistage import Request, SyncOrchestrator
from omnistage.orchestrator.config.schema import load_config
from omnistage.stages.types.diffusion import DiffusionOptions
from omnistage.workers.diffusion.load.pipeline import load_pipe
from training.landscapes import KINDS, caption

from .race import all_at_once, race
from .real_sizes import save_configs


@dataclass(frozen=True)
class Case:
    """A model, and the requests with which it is timed."""

    title: str
    save_configs: Callable[[str], object]  # writes the model's folder
    dtype: str
    defaults: dict[str, Any]
    requests: int = 16
    one_batch_fits: bool = True


def _square(side: int, steps: int) -> dict[str, Any]:
    return {"height": side, "width": side, "num_inference_steps": steps}


SD15 = Case("SD 1.5", partial(save_configs, "sd15"), "float16", _square(512, 30))
SDXL = Case(
    "SDXL", partial(save_configs, "sdxl"), "float16", _square(1024, 20), one_batch_fits=False
)
FLUX = Case(
    "FLUX.1-dev",
    partial(save_configs, "flux"),
    "bfloat16",
    _square(1024, 4),
    one_batch_fits=False,
)


def run_sd15(repeats: int, device: str) -> None:
    run(SD15, repeats, _gpu(device))


def run_sdxl(repeats: int, device: str) -> None:
    run(SDXL, repeats, _gpu(device))


def run_flux(repeats: int, device: str) -> None:
    """Run the FLUX case. Both contenders' weights, 63 GiB, are on the GPU at once."""
    run(FLUX, repeats, _gpu(device))


def _gpu(device: str) -> str:
    if device == "cpu":
        raise SystemExit("a model of real size needs a GPU: add --device cuda")
    return device


def run(case: Case, repeats: int, device: str) -> None:
    title, dtype, defaults = case.title, case.dtype, case.defaults

    def work(round: int) -> list[tuple[str, int]]:
        return [(caption(*KINDS[i]), round * case.requests + i) for i in range(case.requests)]

    def batched(round: int) -> list[Any]:
        prompts, seeds = zip(*work(round), strict=True)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return list(pipe(list(prompts), generator=generators, **defaults).images)

    def scripted(round: int) -> list[Any]:
        return [
            pipe(prompt, generator=torch.Generator().manual_seed(seed), **defaults).images[0]
            for prompt, seed in work(round)
        ]

    def served(round: int) -> list[Any]:
        results = all_at_once(omni, [Request(*each) for each in work(round)])
        return [result["p"].images[0] for result in results]

    def close(expected: list[Any], got: list[Any]) -> bool:
        """Compare with the gap between seeds, since half precision rounds otherwise in a batch."""
        a, b = np.array(expected, float), np.array(got, float)
        gaps.append((np.abs(a - b).mean(), np.abs(a - np.roll(a, 1, axis=0)).mean()))
        return bool(gaps[-1][0] < gaps[-1][1] / 10)

    gaps: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        case.save_configs(folder)
        stage = {"type": "diffusion", "model": folder, "load_format": "dummy", "defaults": defaults}
        config = {"stages": {"p": stage | {"device": device, "dtype": dtype}}}
        options = load_config(config).stages["p"]
        assert isinstance(options, DiffusionOptions)
        with SyncOrchestrator(config) as omni:
            pipe = load_pipe(options, getattr(torch, dtype), torch.device(device), {})
            pipe.set_progress_bar_config(disable=True)
            side, steps = defaults["height"], defaults["num_inference_steps"]
            label = f"{title}, {side} px, {steps} steps, {case.requests} requests"
            contenders: dict[str, Any] = {"plain script": scripted}
            contenders |= {"one static batch": batched} if case.one_batch_fits else {}
            race(label, contenders | {"omnistage": served}, close, repeats)
            own, other = np.mean(gaps, axis=0)
            notes = (
                f"pixels differ by {own:.2f} of 255 on average, and by {other:.1f} between seeds"
            )
            print(f"| {title} | {omni.health()['p'][0].reason}; {notes} | | | |")
