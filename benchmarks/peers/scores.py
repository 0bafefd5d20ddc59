"""Shows each benchmark's ratios beside its target, as a table and as a plot."""

import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..race import race

Timed = tuple[Any, float]  # outputs, and the seconds that count


class Score(NamedTuple):
    """omnistage's speed-up over one peer, and the target for it."""

    title: str
    ratios: list[float]  # one for each round; above 1, omnistage is better
    target: float


def contest(
    work: str,
    contenders: Mapping[str, Callable[[int], Timed]],
    repeats: int,
    same: Callable[[Any, Any], bool] = operator.eq,
) -> dict[str, list[float]]:
    """Race contenders that time themselves. Return each one's seconds, round by round."""
    rounds = race(
        work, dict(contenders), lambda a, b: same(a[0], b[0]), repeats, operator.itemgetter(1)
    )
    return {name: [seconds for _, seconds in each] for name, each in rounds.items()}


def score(title: str, theirs: Sequence[float], ours: Sequence[float], target: float) -> Score:
    return Score(title, [a / b for a, b in zip(theirs, ours, strict=True)], target)


def best(work: str, trials: Mapping[str, float]) -> str:
    """Print the trials of a peer's settings, and return the name of the fastest."""
    for name, seconds in trials.items():
        print(f"| {work}, tuning | {name} | {seconds:.3g} | | |", flush=True)
    return min(trials, key=trials.__getitem__)


def table(scores: Sequence[Score]) -> str:
    lines = ["| omnistage against | Ratio (range) | Target | |", "|---|---|---|---|"]
    for title, ratios, target in scores:
        figure = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        verdict = "met" if median(ratios) >= target else "missed"
        lines.append(f"| {title} | {figure} | {target:.3g}x | {verdict} |")
    return "\n".join(lines)


def plot(scores: Sequence[Score], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.34 * len(scores)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, (_, ratios, target) in enumerate(scores):
        middle, colour = median(ratios), "tab:blue" if median(ratios) >= target else "tab:orange"
        reach = [[middle - min(ratios)], [max(ratios) - middle]]
        axes.errorbar(middle, row, xerr=reach, fmt="o", color=colour)
        axes.plot(target, row, "k|", markersize=14)
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.set_yticks(range(len(scores)), [each.title for each in scores])
    axes.invert_yaxis()
    axes.set_xlabel("omnistage's speed-up: median and range; the tick is the target")
    figure.savefig(path)
