"""Runs the long chaos run and prints its report.

Exits non-zero on any fault, leak or growth, and if anything that the run counts never happened.
"""

import argparse
import logging
import time

import uvloop

from .graphs import GRAPHS
from .run import ChaosRun, leaks

MOST_GROWTH = 1.1  # of resident memory, from the first half's peak to the second's

parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
parser.add_argument("--graph", choices=GRAPHS, default="features")
parser.add_argument("--requests", type=int, default=10_000)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--rounds", type=int, choices=range(2, 51), metavar="2..50", default=10)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

logging.getLogger("omnistage").setLevel(logging.ERROR)
chaos, began = ChaosRun(GRAPHS[args.graph](), args.seed), time.monotonic()
uvloop.run(chaos.run(args.requests, args.kills, args.rounds))

print(f"{args.graph}, seed {args.seed}, {time.monotonic() - began:.0f} s")
print(*(f"{name}: {count}" for name, count in sorted(chaos.counts.items())), sep="\n")
print("\n| Round | Orchestrator MB | Stages MB | Descriptors | Segments | Orphans | Processes |")
print("|---" * 7 + "|")
for number, each in enumerate(chaos.censuses, 1):
    print(f"| {number} | {' | '.join(f'{round(value, 1):g}' for value in each)} |")

faults = chaos.faults + leaks(chaos.censuses)
faults += [f"the run had no {name}" for name, count in chaos.counts.items() if not count]
for name in ("own_mb", "stages_mb"):
    series = [getattr(each, name) for each in chaos.censuses]
    early, late = max(series[: args.rounds // 2]), max(series[args.rounds // 2 :])
    if late > MOST_GROWTH * early:
        faults.append(f"{name} grew from {early:.0f} to {late:.0f}")
print(f"\n{len(faults)} faults", *faults[:20], sep="\n")
raise SystemExit(bool(faults))
