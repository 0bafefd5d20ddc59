"""Runs the benchmarks and prints a Markdown table. Exits non-zero if any outputs differ."""

import argparse
import platform
from collections.abc import Callable
from importlib.metadata import version

import torch

from omnistage.stages.cpus import usable_cpus

from . import (
    busy,
    caches,
    calls,
    ceiling,
    control,
    decoding,
    hybrid,
    large,
    quickstart,
    ranks,
    reuse,
    speech,
    starts,
    steps,
    streams,
    text,
    voice,
)
from .peers import handoff
from .race import HEADING

SUITES: dict[str, Callable[[int, str], object]] = {
    "quickstart": quickstart.run,
    "first-picture": starts.run_first_picture,
    "restart": starts.run_restart,
    "text": text.run,
    "hybrid": hybrid.run,
    "chunks": text.run_chunks,
    "busy": busy.run,
    "steps": steps.run_painter,
    "decoding": decoding.run,
    "caches": caches.run,
    "adapters": control.run_adapters,
    "weights": control.run_weights,
    "voice": voice.run,
    "speech": speech.run,
    "handoff": handoff.run_beside,
    "streams": streams.run,
    "calls": calls.run,
    "reuse": reuse.run,
    "ceiling": ceiling.run,
    "ranks": ranks.run,
}
ON_REQUEST = {
    "ddpm": steps.run_ddpm,
    "sd15": large.run_sd15,
    "sdxl": large.run_sdxl,
    "flux": large.run_flux,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=SUITES | ON_REQUEST, nargs="+", default=SUITES)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

torch.set_num_threads(usable_cpus())
libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "diffusers"))
print(f"{args.device}, {usable_cpus()} threads, {platform.machine()}, {libraries}\n")
print(HEADING)
for name in args.only:
    (SUITES | ON_REQUEST)[name](args.repeats, args.device)
