"""Starts a replica with the launcher that its options ask for."""

import pkgutil
import sys
from collections.abc import Iterable

from ...transport.errors import ConfigError
from ...transport.messages import Load
from ..callables import name_of
from ..options.common import StageOptions
from . import LAUNCHERS
from .attached import Claim
from .launcher import Launcher, ReplicaSpec
from .link import Link, Watcher
from .process import log
from .ranks import RankGroup


def launcher_for(options: StageOptions) -> type[Launcher]:
    """Return the class in `LAUNCHERS` that runs this stage."""
    name = "inline" if options.inline else options.run_site.launcher or "process"
    if options.run_site.address:
        name = "attached"
    try:
        kind: type[Launcher] = pkgutil.resolve_name(f"{__package__}.{LAUNCHERS[name]}")
    except ModuleNotFoundError as error:
        remedy = f"omnistage has it as the extra `{name}`"
        raise ConfigError(f"launcher: {error.name} is not installed; {remedy}") from None
    return kind


async def prepare(stages: Iterable[StageOptions]) -> None:
    """Let each launcher that these stages use set itself up. Call this before `launch`."""
    stages = list(stages)
    for kind in set(map(launcher_for, stages)):
        await kind.prepare([options for options in stages if launcher_for(options) is kind])


def launch(
    name: str,
    replica: int,
    options: StageOptions,
    threads: int,
    watcher: Watcher,
    claim: Claim = Claim(),  # noqa: B008
    pins: dict[str, str] | None = None,
) -> Link | RankGroup:
    """Start a replica's workers, which share `threads`, and return the link to them."""
    labels = [f"{name}:{replica}"]
    if options.rank_count > 1:
        labels = [f"{name}:{replica}.{rank}" for rank in range(options.rank_count)]
    try:
        spec = ReplicaSpec(options, replica, labels, restarting=claim.again)
        launchers = launcher_for(options).for_replica(spec)
    except ConfigError as error:
        raise ConfigError(f"stage {name!r} (replica {replica}): {error}", stage=name) from None
    load = Load(
        options=options,
        import_path=list(map(str, sys.path)),
        threads=options.threads or launchers[0].threads or max(1, threads // len(labels)),
        log_level=log.getEffectiveLevel(),
        stage=name,
        replica=replica,
        kind=name_of(type(options)),
        owner=claim.owner,
        fresh=claim.fresh,
        pins=dict(pins or {}),
    )
    if len(launchers) == 1:
        return Link(load, launchers[0], watcher)
    return RankGroup(load, launchers, watcher)
