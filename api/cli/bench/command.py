"""Checks the flags, prepares the requests, warms up, measures, and reports."""

import asyncio
import itertools
import os
from argparse import Namespace
from contextlib import suppress
from functools import cache

import msgspec
import uvloop

from ...orchestrator.config.arguments import checked_integer, checked_seconds, checked_seed
from ...orchestrator.config.loading import read_source
from ...orchestrator.signals import Signals
from ...transport.errors import InvalidRequest, OmniError
from ..logs import note, show_log
from ..overrides import overridden
from ..run.input_files import map_files
from ..run.rows import Row, Rows
from .bottleneck import bottleneck
from .figures import Figures, Run
from .load import LoadGenerator, Plan
from .local import Local
from .remote import Remote
from .report import show

CONCURRENCY = 16
MAX_CONCURRENCY = 100_000
MAX_REQUESTS = 10**9

Target = Local | Remote


def bench(args: Namespace) -> int:
    """Run the command and return its exit status."""
    plan, target = _plan(args), _target(args)
    checked_integer("--warmup", args.warmup, 0, MAX_REQUESTS)
    rows = Rows(args.prompt, args.prompts, args.file, args.each)
    rows.build(target.declared)
    path = args.json
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise InvalidRequest(f"--json: {path} cannot be written")
    show_log(args.verbose, is_service=False)
    signals = Signals()

    async def main() -> int:
        task = asyncio.create_task(_measure(target, rows, plan, args))
        signals.install(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        try:
            return await task
        except asyncio.CancelledError:  # a signal came before the measurement began
            return 1
        finally:
            await target.close()

    status = uvloop.run(main())
    return 128 + signals.received if signals.received else status


def _plan(args: Namespace) -> Plan:
    """Check the flags that describe the load, and fill in their defaults."""
    plan = Plan(seed=checked_seed(args.seed), timeout=_positive("--timeout", args.timeout))
    if args.rate is None:
        given = CONCURRENCY if args.concurrency is None else args.concurrency
        plan.concurrency = checked_integer("--concurrency", given, 1, MAX_CONCURRENCY)
    elif 1e-6 <= args.rate <= 1e6:
        plan.rate = args.rate
    else:
        raise InvalidRequest("--rate: expected requests a second, from 0.000001 to 1000000")
    if args.duration is None:
        given = max(100, 4 * (plan.concurrency or 0)) if args.requests is None else args.requests
        plan.requests = checked_integer("--requests", given, 1, MAX_REQUESTS)
        plan.concurrency = plan.concurrency and min(plan.concurrency, plan.requests)
    else:
        plan.duration = _positive("--duration", args.duration)
    return plan


def _positive(flag: str, seconds: float) -> float:
    if seconds <= 0:
        raise InvalidRequest(f"{flag}: expected more than 0 seconds")
    return checked_seconds(flag, seconds)


def _target(args: Namespace) -> Target:
    """Return the pipeline or server that CONFIG names. Refuse flags that cannot apply to it."""
    if "://" not in args.config:
        for flag, value in (("--api-key", args.api_key), ("--model", args.model)):
            if value is not None:
                raise InvalidRequest(f"{flag} is for a server's URL, which starts with http://")
        return Local(overridden(read_source(args.config), args.set), args.want)
    if not args.config.lower().startswith(("http://", "https://")):
        raise InvalidRequest(f"{args.config}: a server's URL starts with http:// or https://")
    if args.set or args.verbose:
        flag = "--set" if args.set else "-v"
        raise InvalidRequest(f"{flag} cannot apply to a running server; give it to `serve`")
    api_key = args.api_key or os.environ.get("OMNISTAGE_API_KEY")
    return Remote(args.config, api_key, args.model, args.want)


def _in_memory(all_rows: Rows, target: Target, most: int | None) -> list[Row]:
    """Return the first `most` rows, with each file read once and before any clock runs."""
    if all_rows.has_columns:  # only an open target knows the names and types of its arguments
        all_rows.build(target.declared)
    if all_rows.carried:
        note(f"not sent, since no stage reads them: {', '.join(all_rows.carried)[:500]}")
    rows, read = list(itertools.islice(all_rows, most)), cache(target.read)
    for row in rows:
        row.inputs |= map_files(read, row.files)
    return rows


async def _measure(target: Target, all_rows: Rows, plan: Plan, args: Namespace) -> int:
    """Run the load test and report on it, even after a signal or the loss of the server."""
    await target.open()
    most = plan.requests and max(plan.requests, args.warmup)
    rows = await asyncio.to_thread(_in_memory, all_rows, target, most)
    if count := args.warmup:
        clients = min(count, plan.concurrency or CONCURRENCY)
        brief = Plan(concurrency=clients, requests=count, seed=plan.seed, timeout=plan.timeout)
        warmup = LoadGenerator(target.send, rows, brief)
        await warmup.send_all()
        if failures := [each.failure for each in warmup.run.samples if each.failure]:
            note(f"{len(failures)} of {count} warm-up requests failed: {failures[0].message}")

    how = f"{plan.rate:g} a second" if plan.rate else f"{plan.concurrency} at a time"
    how_many = f"{plan.requests} requests" if plan.requests else f"requests for {plan.duration:g} s"
    run, stopped = Run(before=(await target.load()).stages), None
    note(f"sending {how_many}, {how}; Ctrl-C reports early")
    try:
        await LoadGenerator(target.send, rows, plan, run).send_all()
    except asyncio.CancelledError:
        stopped = "a signal"
    except InvalidRequest:
        raise
    except OmniError as error:
        stopped = str(error)
    if stopped:
        note(f"stopped by {stopped}; {run.sent - len(run.samples)} requests were cancelled")
    with suppress(OmniError, asyncio.CancelledError):
        run.after = (await target.load()).stages

    measured = Figures(run, target.nodes)
    limit = bottleneck(measured)
    show(f"at {how}" if plan.rate else how, measured, limit)
    if args.json:
        report = {"format": 1, "plan": plan, "sent": run.sent, "stopped": stopped}
        report |= vars(measured) | {"bottleneck": limit}
        encoded = msgspec.json.encode(report, enc_hook=vars)
        args.json.write_bytes(msgspec.json.format(encoded) + b"\n")
    return int(measured.finished < run.sent)
