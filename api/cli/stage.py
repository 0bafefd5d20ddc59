"""`omnistage stage`: runs one replica by itself, for an orchestrator to attach to."""

import asyncio
import os
from argparse import Namespace

import uvloop

from ..orchestrator.config.loading import Source
from ..orchestrator.config.schema import load_stage
from ..orchestrator.host import Host
from ..orchestrator.signals import Signals
from ..stages.options.launch import key_for
from ..transport.errors import ConfigError
from ..transport.tcp.addresses import endpoint
from .logs import show_log


def host_stage(source: Source, args: Namespace) -> int:
    """Run the replica until a signal arrives, and return the exit status."""
    written, options = load_stage(source, args.name)
    if not 0 <= args.replica < options.replicas:
        raise ConfigError(f"--replica: the stage has {options.replicas}, counted from 0")
    site = written.run_site
    address = args.listen or next(iter(site.addresses[args.replica :]), None)
    if address is None:
        raise ConfigError("--listen: is needed, as the stage has no `address`")
    endpoint("--listen", address)
    named = site.key_file and source.folder / os.path.expanduser(site.key_file)
    key = key_for(address, args.key_file or named)
    show_log(args.verbose)

    async def run() -> int:
        host, loop = Host(args.name, args.replica, written, options), asyncio.get_running_loop()
        signals = Signals()
        signals.install(lambda: loop.call_soon_threadsafe(host.stop))
        try:
            await host.run(address, key)
        finally:
            signals.restore()
        assert signals.received is not None  # Only a signal ends the host without an error.
        return 128 + signals.received

    return uvloop.run(run())
