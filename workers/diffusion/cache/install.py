"""Puts the chosen step cache on a pipeline's denoisers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from greenlet import getcurrent

from ....stages.types.diffusion_acceleration import (
    Cache,
    DBCache,
    FirstBlockCache,
    MagCache,
    TaylorSeerCache,
    TeaCache,
)
from ....transport.errors import ConfigError
from ..run import Run
from . import residual, stock
from .shares import Shares


class StepCache:
    def __init__(self, options: Cache, denoisers: dict[str, Any]) -> None:
        shares = Shares(options.type)
        self.scope = shares.scope
        self.magnitudes = (
            stock.Magnitudes(options, shares) if isinstance(options, MagCache) else None
        )
        models = stock.skippable(denoisers).values()
        if not models:
            raise ConfigError("cache: none of this pipeline's components takes a timestep")
        for model in models:
            model.cache_context = _naming_the_branch
            if not isinstance(options, TaylorSeerCache):
                _check_blocks(options, model)
            match options:
                case FirstBlockCache():
                    stock.first_block(options, model, shares)
                case MagCache() if self.magnitudes is not None:
                    self.magnitudes.apply(model)
                case TaylorSeerCache():
                    stock.taylorseer(options, model, shares)
                case TeaCache():
                    residual.Tea(options, model, shares)
                case DBCache():
                    residual.DualBlock(options, model, shares)


def _check_blocks(options: Cache, model: Any) -> None:
    blocks = stock.blocks_of(model)
    if len(blocks) < 2:
        raise ConfigError(
            f"cache: {options.type} skips a line of transformer blocks, and {type(model).__name__} "
            f"has {len(blocks) or 'none'}; taylorseer with `cache_identifiers` takes any module"
        )
    for block in blocks:
        stock.Streams(block)


@contextmanager
def _naming_the_branch(name: str, **_: Any) -> Iterator[None]:
    """The stock `cache_context` leaves the name on the shared model while the run is parked."""
    run = getcurrent()
    assert isinstance(run, Run)
    run.branch = name
    try:
        yield
    finally:
        run.branch = None
