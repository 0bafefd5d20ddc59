"""Measures the cost of a long queue against a short one, and of an idle pipeline."""

import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from .client import Route
from .overhead import two_stages
from .programs import Program, free_port, module, omnistage_server
from .scores import Score, Timed, contest, score

SHORT, LONG = "1,000 queued", "10,000 queued"
IDLE_S = 10


def run_queue(repeats: int, device: str) -> list[Score]:
    held: dict[int, list[float]] = {1000: [], 10_000: []}

    def queued(count: int, round: int) -> Timed:
        with Program(*module("queued")) as program:
            right, seconds, size = program.ask(two_stages(batched=False), count)
        held[count] += [size] * bool(round)
        return right, seconds

    contenders = {SHORT: partial(queued, 1000), LONG: partial(queued, 10_000)}
    took = contest("Each no-op request", contenders, repeats, lambda a, b: bool(a and b))
    for count, sizes in held.items():
        print(f"| Bytes for each request | {count:,} queued | {median(sizes):.0f} | | |")
    return [
        score(f"{LONG}, time each: at 1,000", took[SHORT], took[LONG], 1 / 1.2),
        score(f"{LONG}, memory each: at 1,000", held[1000], held[10_000], 1 / 1.2),
    ]


def _cpu_s(processes: list[psutil.Process]) -> float:
    """Return the processes' CPU seconds from the scheduler. psutil counts only ticks of 10 ms."""
    threads = (path for each in processes for path in Path(f"/proc/{each.pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def run_idle(repeats: int, device: str) -> list[Score]:
    """Measure the idle quick start behind `omnistage serve`, once it has answered a request."""
    route = Route(free_port(), "/v1/generate", lambda prompt: {"inputs": prompt})
    flags = [part for s in ("writer", "painter") for part in ("--set", f"{s}.device={device}")]
    with omnistage_server("quickstart", route.port, *flags) as server:
        server.until(partial(route.attempt, "a lighthouse under the stars"))
        time.sleep(1)
        processes, shares = server.processes(), []
        for _ in range(repeats):
            before = _cpu_s(processes)
            time.sleep(IDLE_S)
            shares.append((_cpu_s(processes) - before) / IDLE_S)
        megabytes = processes[0].memory_info().rss / 1e6
    figure = f"{median(shares):.3%} ({min(shares):.3%}-{max(shares):.3%})"
    print(f"| Idle | all {len(processes)} processes' share of a core | {figure} | | |")
    print(f"| Idle | the server's resident MB | {megabytes:.0f} | | |")
    return [
        Score("Idle CPU: a limit of 0.1% of a core", [0.001 / share for share in shares], 1),
        Score("The server's memory: a limit of 80 MB", [80 / megabytes], 1),
    ]
