"""Runs the soak and prints its report. Exits non-zero on a wrong or hung answer, or on growth."""

import argparse

import uvloop

from .growth import grown, table
from .run import SoakRun

parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=60)
parser.add_argument("--rate", type=float, default=8, help="clients that start each second")
parser.add_argument("--rounds", type=int, choices=range(2, 61), metavar="2..60", default=12)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

soak = SoakRun(args.seed)
uvloop.run(soak.run(60 * args.minutes, args.rate, args.rounds))

print(f"{args.minutes:g} minutes, seed {args.seed}, {soak.core_share:.0%} of a core")
print(*(f"{name}: {count}" for name, count in sorted(soak.counts.items())), sep="\n")
print("\nEach cell has private MB, descriptors and threads.\n", table(soak.samples), sep="\n")

faults = soak.faults + grown(soak.samples)
faults += [f"the warm-up had no {name}" for name in soak.missing_from_warm_up]
print(f"\n{len(faults)} faults", *faults[:20], sep="\n")
raise SystemExit(bool(faults))
