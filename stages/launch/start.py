"""Starts a replica with the launcher that its options ask for."""

import pkgutil
import sys
from collections.abc import Collection

from msgspec import structs

from ...transport.errors import ConfigError
from ...transport.messages import Load
from ..callables import name_of
from ..options.common import StageOptions
from ..options.launch import LAUNCHERS
from ..pickles import pickles_in
from .attached import AttachedLauncher
from .inline import InlineLauncher
from .launcher import Launcher
from .link import Link, OnDeath, OnMessage
from .process import log
from .ranks import RankGroup
from .standby import Standby


def launcher_for(options: StageOptions) -> type[Launcher]:
    """Return the launcher that the stage's `inline`, `address` or `launcher` selects."""
    if options.inline or options.run_site.address:
        return InlineLauncher if options.inline else AttachedLauncher
    name = options.run_site.launcher or "process"
    try:
        kind: type[Launcher] = pkgutil.resolve_name(f"{__package__}.{LAUNCHERS[name]}")
    except ModuleNotFoundError as error:
        remedy = f"omnistage has it as the extra `{name}`"
        raise ConfigError(f"launcher: {error.name} is not installed; {remedy}") from None
    return kind


async def prepare(stages: Collection[StageOptions]) -> None:
    """Let each launcher that these stages use set itself up. Call this before `launch`."""
    for kind in set(map(launcher_for, stages)):
        await kind.prepare([options for options in stages if launcher_for(options) is kind])


def launch(
    load: Load, on_message: OnMessage, on_death: OnDeath, standby: Standby
) -> Link | RankGroup:
    """Start a replica's workers, which share `load.threads`, and return the link to them."""
    options: StageOptions = load.options
    load = structs.replace(
        load,
        threads=options.threads or max(1, load.threads // options.rank_count),
        kind=name_of(type(options)),
        rank_count=options.rank_count,
        import_path=list(map(str, sys.path)),
        log_level=log.getEffectiveLevel(),
        pickles=pickles_in(options),
    )
    try:
        launchers = standby.take(load, launcher_for(options))
    except ConfigError as error:
        message = f"stage {load.stage!r} (replica {load.replica}): {error}"
        raise ConfigError(message, stage=load.stage) from None
    if len(launchers) == 1:
        return Link(launchers[0], on_message, on_death)
    return RankGroup(launchers, on_message, on_death)
