"""Runs the benchmarks and prints a Markdown table. Exits non-zero if any outputs differ."""

import argparse
import platform
from importlib.metadata import version

import torch

from omnistage.stages.cpus import usable_cpus

from . import quickstart, text

SUITES = {"quickstart": quickstart.run, "text": text.run}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", choices=SUITES)
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()

torch.set_num_threads(usable_cpus())
libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "diffusers"))
print(f"{args.device}, {usable_cpus()} threads, {platform.machine()}, float32, {libraries}\n")
print("| Work | Run by | Median s | Speed-up (range) | Other CPU use |\n|---|---|---|---|---|")
for name, run in SUITES.items():
    if args.only in (None, name):
        run(args.repeats, args.device)
