"""Applies the step cache that a stage's options choose to a pipeline's denoisers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....stages.types.diffusion_acceleration import MagCache
from ....transport.errors import ConfigError
from ..blocks import Streams, blocks_of, skippable
from ..pipeline import Pipeline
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


def install_cache(options: Any, pipeline: Pipeline) -> stock.Magnitudes | None:
    """Install the cache that `options` describe. Return MagCache's object, for its calibration."""
    runner = HookRunner(options.type)
    pipeline.scopes.append(runner.scope)
    magnitudes = stock.Magnitudes(options, runner) if isinstance(options, MagCache) else None
    for model in skippable(pipeline.denoisers).values():
        model.cache_context = _naming_the_branch
        if options.type != "taylorseer":
            _check_blocks(options.type, model)
        if magnitudes:
            magnitudes.apply(model)
        else:
            _INSTALLERS[options.type](options, model, runner)
    return magnitudes


def _check_blocks(cache: str, model: Any) -> None:
    """Refuse a model that has too few transformer blocks, or blocks of an unknown kind."""
    if len(blocks := blocks_of(model)) < 2:
        raise ConfigError(
            f"cache: {cache} skips transformer blocks, and {type(model).__name__} "
            f"has {len(blocks) or 'none'}; taylorseer with `cache_identifiers` takes any module"
        )
    for block in blocks:
        Streams(block)  # Raises for a kind of block whose outputs are unknown.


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
