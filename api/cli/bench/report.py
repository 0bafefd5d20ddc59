"""Prints a load test's figures as tables."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..logs import printable
from .bottleneck import Bottleneck
from .figures import Figures, Seconds


def show(load: str, figures: Figures, limit: Bottleneck) -> None:
    """Print the report. `load` describes the rate or the concurrency."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 120)  # or a long name would cut the figures short

    def say(line: str, style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    rates = f"{_number(figures.requests_per_s)} requests/s"
    rates += f", {_number(figures.tokens_per_s)} tokens/s" if figures.tokens_per_s else ""
    say(f"{figures.finished} finished in {_number(figures.seconds)} s, {load}: {rates}", "bold")
    if figures.overloaded:
        say(f"{figures.overloaded} refused as overload (429)", "yellow")
    for kind, failures in figures.failed.items():
        say(f"{failures.count} failed with {kind}: {failures.example[:500]}", "red")
    if figures.finished:
        console.print("", _times(figures), "", _stages(figures), "")
    named = {"stage": limit.stage, "generator": "the load generator"}.get(limit.kind, limit.kind)
    say(f"Bottleneck: {named}. {limit.reason}", "bold")


def _times(figures: Figures) -> Table:
    groups: dict[str, dict[str, Seconds | None]] = {
        "request": {
            "latency": figures.latency,
            "first token": figures.first_token,
            "entrance": figures.entrance,
        }
    }
    for name, stage in figures.stages.items():
        groups[name] = {"queue": stage.queue, "run": stage.run, "first token": stage.first_token}
    table = _table(("ms", ""), ("p50", "p90", "p99"))
    for name, rows in groups.items():
        for what, each in rows.items():
            if each:
                times = (f"{seconds * 1000:,.1f}" for seconds in (each.p50, each.p90, each.p99))
                table.add_row(name, what, *times)
                name = ""
    return table


def _stages(figures: Figures) -> Table:
    columns = ("finished", "replicas", "utilisation", "mean batch", "tokens/s")
    table = _table(("stage",), columns)
    for name, stage in figures.stages.items():
        busy = "-" if stage.utilisation is None else f"{stage.utilisation:.0%}"
        means = ("-" if n is None else _number(n) for n in (stage.mean_batch, stage.tokens_per_s))
        table.add_row(name, str(stage.finished), str(stage.replicas or "-"), busy, *means)
    return table


def _table(names: tuple[str, ...], numbers: tuple[str, ...]) -> Table:
    """Return a table with a column for each heading. Those in `numbers` are aligned right."""
    right = (Column(heading, justify="right") for heading in numbers)
    return Table(*names, *right, box=None, pad_edge=False)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
