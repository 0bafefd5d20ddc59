"""Runs several pipelines side by side, so that stages with the same options share processes."""

from collections.abc import Iterable

from .config.loading import ConfigLike
from .orchestrator import Orchestrator
from .pool.group import PoolGroup


def orchestrators_for(configs: Iterable[ConfigLike]) -> list[Orchestrator]:
    """Return an orchestrator for each config. Start and close them all on one event loop."""
    group = PoolGroup()
    return [Orchestrator(config, _group=group) for config in configs]
