"""Measures the longest gap between one request's steps while another's output is decoded."""

import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLWan,
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    WanPipeline,
    WanTransformer3DModel,
)

from omnistage import Progress, SyncOrchestrator

from .race import same_pictures
from .steps import PAINTER, PAINTER_DEFAULTS


def _with_a_real_vae() -> Any:
    """Return the toy with a VAE as wide as Stable Diffusion's, with random weights."""
    pipe = DiffusionPipeline.from_pretrained(PAINTER)
    widths = [512] * (len(pipe.vae.config.block_out_channels) - 2)
    changes = {"block_out_channels": [128, 256, *widths], "norm_num_groups": 32}
    pipe.register_modules(
        vae=AutoencoderKL.from_config(pipe.vae.config, **changes, layers_per_block=2)
    )
    return pipe


def _small_wan() -> Any:
    """Return Wan 2.1's VAE with random weights, behind a small transformer."""
    toy = DiffusionPipeline.from_pretrained(PAINTER)
    text_dim = toy.text_encoder_2.config.d_model
    transformer = WanTransformer3DModel(
        num_attention_heads=2, text_dim=text_dim, ffn_dim=512, num_layers=4
    )
    scheduler = FlowMatchEulerDiscreteScheduler()
    return WanPipeline(
        toy.tokenizer_2, toy.text_encoder_2, AutoencoderKLWan(), scheduler, transformer
    )


def run(repeats: int, device: str) -> None:
    large = {"height": 384, "width": 384}
    _run("a picture of 384 px", _with_a_real_vae, {}, large, repeats, device)
    small, large = (
        {"height": 32, "width": 32, "num_frames": 1},
        {"height": 128, "width": 128, "num_frames": 17},
    )
    _run("17 frames of 128 px", _small_wan, small, large, repeats, device)


def _run(
    title: str,
    build: Callable[[], Any],
    small: dict[str, int],
    large: dict[str, int],
    repeats: int,
    device: str,
) -> None:
    """Stream a small request's steps for as long as a large request of one step takes."""
    torch.manual_seed(0)
    pipe = build().to(device)
    pipe.set_progress_bar_config(disable=True)
    defaults = PAINTER_DEFAULTS | small | {"output_type": "pil"}
    large = large | {"num_inference_steps": 1}

    def finished() -> Any:
        output = omni.generate("night sky", seed=0, params={"p": large})["p"]
        if output.video:
            output.mp4()
        else:
            output.images[0].save(io.BytesIO(), "PNG")
        return output.video[0] if output.video else output.images

    with TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        pipe.save_pretrained(folder)
        stage = {"type": "diffusion", "model": folder, "device": device, "dtype": "float32"}
        with SyncOrchestrator({"stages": {"p": stage | {"defaults": defaults}}}) as omni:
            began = time.perf_counter()
            (made,) = pipe(
                "night sky", generator=torch.Generator().manual_seed(0), **defaults | large
            )[0]
            whole, longest, usual = time.perf_counter() - began, [], []
            for _ in range(repeats):
                with omni.stream("sea", params={"p": {"num_inference_steps": 1000}}) as events:
                    next(events)
                    result, times = thread.submit(finished), [time.perf_counter()]
                    for event in events:
                        times += [time.perf_counter()] * isinstance(event, Progress)
                        if result.done():
                            break
                if not same_pictures(made if isinstance(made, list) else [made], result.result()):
                    raise SystemExit(f"{title}: the output differs from the stock pipeline's")
                gaps = [after - before for before, after in pairwise(times)]
                longest.append(max(gaps))
                usual.append(median(gaps))
    work = f"Gaps between steps beside {title}"
    print(f"| {work} | the stock call, which a step would wait for | {whole:.3g} | | |")
    print(f"| {work} | omnistage, the median gap | {median(usual):.3g} | | |")
    bounds = f"({min(longest):.3g}-{max(longest):.3g} s)"
    print(f"| {work} | omnistage, the longest gap | {median(longest):.3g} | {bounds} | |")
