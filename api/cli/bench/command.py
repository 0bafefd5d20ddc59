"""From the flags to a report: prepares the requests, warms up, and measures."""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from msgspec.structs import asdict

from ...orchestrator.config.arguments import checked_integer, checked_seconds, checked_seed
from ...orchestrator.config.loading import read_source
from ...orchestrator.signals import Signals
from ...transport.errors import InvalidRequest, OmniError
from ..logs import show_warnings
from ..overrides import overridden
from ..run import input_files
from ..run.display import printable
from ..run.rows import Prompts, Row
from .bottleneck import bottleneck
from .figures import Run, figures
from .load import Load, Plan, Target
from .local import Local
from .remote import Remote
from .report import show

CONCURRENCY = 16
MAX_CONCURRENCY = 100_000
MAX_REQUESTS = 10**9


def bench(args: Namespace) -> int:
    """Returns the exit status."""
    plan, target = _plan(args), _target(args)
    warmup = checked_integer("--warmup", args.warmup, 0, MAX_REQUESTS)
    rows = _rows(args, target, plan.requests and max(plan.requests, warmup))
    if args.json:
        _check_writable(args.json)
    show_warnings(args.verbose)
    signals = Signals()

    async def main() -> int:
        task = asyncio.create_task(_bench(target, rows, plan, warmup, args.json))
        signals.install(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        try:
            with suppress(asyncio.CancelledError):
                return await task
            return 1
        finally:
            await target.close()

    status = uvloop.run(main())
    return 128 + signals.received if signals.received else status


def _plan(args: Namespace) -> Plan:
    concurrency = requests = duration = None
    if args.rate is None:
        given = CONCURRENCY if args.concurrency is None else args.concurrency
        concurrency = checked_integer("--concurrency", given, 1, MAX_CONCURRENCY)
    elif not 1e-6 <= args.rate <= 1e6:
        raise InvalidRequest("--rate: expected requests a second, from 0.000001 to 1000000")
    if args.duration is None:
        given = max(100, 4 * (concurrency or 0)) if args.requests is None else args.requests
        requests = checked_integer("--requests", given, 1, MAX_REQUESTS)
        concurrency = concurrency and min(concurrency, requests)
    else:
        duration = _positive("--duration", args.duration)
    timeout = _positive("--timeout", args.timeout)
    return Plan(args.rate, concurrency, requests, duration, checked_seed(args.seed), timeout)


def _positive(flag: str, seconds: float) -> float:
    if seconds <= 0:
        raise InvalidRequest(f"{flag}: expected more than 0 seconds")
    return checked_seconds(flag, seconds)


def _target(args: Namespace) -> Target:
    if "://" not in args.config:
        if args.api_key is not None:
            raise InvalidRequest("--api-key is for a server's URL, which starts with http://")
        return Local(overridden(read_source(args.config), args.set), args.want)
    if not args.config.lower().startswith(("http://", "https://")):
        raise InvalidRequest(f"{args.config}: a server's URL starts with http:// or https://")
    if args.set or args.verbose:
        flag = "--set" if args.set else "-v"
        raise InvalidRequest(f"{flag} cannot apply to a running server; give it to `serve`")
    return Remote(args.config, args.api_key or os.environ.get("OMNISTAGE_API_KEY"), args.want)


def _rows(args: Namespace, target: Target, most: int | None) -> list[Row]:
    """With their files among their inputs. Each is read once, and before any clock runs."""
    with tempfile.TemporaryFile() as spool:
        prompts = Prompts(args.prompt, args.prompts, spool, input_files.from_flags(args.file))
        rows = list(itertools.islice(prompts, most))
    read: dict[str, dict[str, Any]] = {}
    for row in rows:
        for name, file in row.pictures.items():
            if (key := repr((name, file))) not in read:
                read[key] = target.read({name: file})
            row.inputs |= read[key]
    return rows


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidRequest(f"--json: {path} cannot be written")


async def _bench(
    target: Target, rows: list[Row], plan: Plan, warmup: int, json: Path | None
) -> int:
    if target.nodes:
        _note(f"loading {', '.join(node.name for node in target.nodes)}")
    await target.open()
    if warmup:
        clients = min(warmup, plan.concurrency or CONCURRENCY)
        warming = Load(target, rows, Plan(None, clients, warmup, None, plan.seed, plan.timeout))
        await warming.run()
        if failures := [each.failure for each in warming.samples if each.failure]:
            _note(f"{len(failures)} of {warmup} warm-up requests failed: {failures[0].message}")

    how = f"{plan.rate:g} a second" if plan.rate else f"{plan.concurrency} at a time"
    how_many = f"{plan.requests} requests" if plan.requests else f"requests for {plan.duration:g} s"
    load, before, stopped = Load(target, rows, plan), await target.steps(), None
    _note(f"sending {how_many}, {how}; Ctrl-C reports early")
    began, cpu_began = time.perf_counter(), time.thread_time()
    try:
        await load.run()
    except asyncio.CancelledError:
        stopped = "a signal"
    except InvalidRequest:
        raise
    except OmniError as error:
        stopped = str(error)
    seconds, cpu_s = time.perf_counter() - began, time.thread_time() - cpu_began
    if stopped:
        _note(f"stopped by {stopped}; {load.sent - len(load.samples)} requests were cancelled")
    after = {}
    with suppress(OmniError, asyncio.CancelledError):
        after = await target.steps()

    run = Run(load.samples, seconds, cpu_s, load.stalled_s, before, after)
    measured = figures(run, target.nodes)
    limit = bottleneck(measured)
    show(f"at {how}" if plan.rate else how, measured, limit)
    if json:
        whole = {"format": 1, "plan": plan, "sent": load.sent, "stopped": stopped}
        whole |= asdict(measured) | {"bottleneck": limit}
        json.write_bytes(msgspec.json.format(msgspec.json.encode(whole)) + b"\n")
    return int(measured.finished < load.sent)


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr)
