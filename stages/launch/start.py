"""Starts a replica wherever its options put it."""

import importlib.util
import sys
from collections.abc import Iterable, Sequence

from msgspec import structs

from ...transport.errors import ConfigError
from ...transport.messages import Load
from ..callables import name_of
from ..options.common import StageOptions
from .attached import Attachment, Claim
from .environment import environment
from .inline import StageThread
from .launcher import Launcher
from .link import Link, Watcher
from .process import StageProcess, log
from .ranks import RankGroup


async def prepare(stages: Iterable[StageOptions]) -> None:
    """Before the first of them is launched."""
    if waits := [
        options.run_site.patience_s for options in stages if options.run_site.launcher == "ray"
    ]:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("launcher: ray is not installed; omnistage has it as the extra `ray`")
        from .ray import connect  # slow to import

        await connect(max(waits))


def launch(
    name: str,
    replica: int,
    options: StageOptions,
    threads: int,
    watcher: Watcher,
    claim: Claim = Claim(),  # noqa: B008
    pins: dict[str, str] | None = None,
) -> Link | RankGroup:
    """`threads` are for all of its ranks."""
    title = f"{name}:{replica}"
    titles = (
        [f"{title}.{n}" for n in range(options.rank_count)] if options.rank_count > 1 else [title]
    )
    threads = options.threads or max(1, threads // len(titles))
    launchers: Sequence[Launcher]
    try:
        if (site := options.run_site).address:
            launchers = [Attachment(site.addresses[replica], options, claim.again)]
        elif site.launcher == "ray":
            from .ray import place

            launchers, threads = place(titles, options)
        elif options.inline:
            launchers = [StageThread(title)]
        else:
            launchers = [StageProcess(t, environment(options, n)) for n, t in enumerate(titles)]
    except ConfigError as error:
        raise ConfigError(f"stage {name!r} (replica {replica}): {error}", stage=name) from None
    paths, level, kind = list(map(str, sys.path)), log.getEffectiveLevel(), name_of(type(options))
    load = Load(options, paths, threads, level, name, replica, kind, 0, claim.owner, claim.fresh)
    load = structs.replace(load, pins=dict(pins or {}))
    if len(launchers) == 1:
        return Link(load, launchers[0], watcher)
    return RankGroup(load, launchers, watcher)
