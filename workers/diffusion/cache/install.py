"""Applies the step cache that a stage's options choose to a pipeline's denoisers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....stages.types.diffusion_acceleration import Cache, MagCache
from ....transport.errors import ConfigError
from ..run import Run
from . import residual, stock
from .per_run import HookRunner

# Each takes the options, one denoiser and the runner. MagCache's denoisers share one object.
_INSTALLERS: dict[str, Callable[[Any, Any, HookRunner], object]] = {
    "first_block": stock.first_block,
    "taylorseer": stock.taylorseer,
    "tea": residual.Tea,
    "db": residual.DualBlock,
}


class StepCache:
    """An installed step cache. `scope` must surround every forward of a denoiser."""

    def __init__(self, options: Cache, denoisers: dict[str, Any]) -> None:
        runner = HookRunner(options.type)
        self.scope = runner.scope
        self.magnitudes = (
            stock.Magnitudes(options, runner) if isinstance(options, MagCache) else None
        )
        if not (models := stock.skippable(denoisers).values()):
            raise ConfigError("cache: none of this pipeline's components takes a timestep")
        for model in models:
            model.cache_context = _naming_the_branch
            if options.type != "taylorseer":
                _check_blocks(options, model)
            if self.magnitudes:
                self.magnitudes.apply(model)
            else:
                _INSTALLERS[options.type](options, model, runner)


def _check_blocks(options: Cache, model: Any) -> None:
    if len(blocks := stock.blocks_of(model)) < 2:
        raise ConfigError(
            f"cache: {options.type} skips transformer blocks, and {type(model).__name__} "
            f"has {len(blocks) or 'none'}; taylorseer with `cache_identifiers` takes any module"
        )
    for block in blocks:
        stock.Streams(block)  # Raises for a kind of block whose outputs are unknown.


@contextmanager
def _naming_the_branch(name: str, **_: Any) -> Iterator[None]:
    """Replace `cache_context`, which leaves the name on the shared model while a run is parked."""
    run = Run.current()
    assert run is not None
    run.branch = name
    try:
        yield
    finally:
        run.branch = None
