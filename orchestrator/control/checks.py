"""The checks that several control methods make before they send anything."""

from collections.abc import Callable
from typing import Any

from ...transport.calls import Control
from ...transport.errors import ConfigError, InvalidRequest, StageAsleep, a_stage
from ..pipeline import Pipeline
from ..pool.pool import StagePool


def pool_with(pipeline: Pipeline, stage: str, control: type[Control]) -> StagePool:
    """Return a stage's pool, or raise if its type does not handle this control call."""
    pool = pipeline.pool(stage)
    if control.method not in pool.ready.controls:
        message = f"stage {stage!r}: {a_stage(pool.options.type)} has no {control.method}"
        raise InvalidRequest(message, stage=stage)
    return pool


def check_awake(pool: StagePool, method: str) -> None:
    if "weights" in pool.desired.asleep:
        message = f"stage {pool.name!r} is asleep, and {method} needs its weights: call wake_up"
        raise StageAsleep(message, stage=pool.name)


def located(locate: Callable[..., str], *args: Any) -> str:
    """Find a path in the way that a config does, but raise InvalidRequest and not ConfigError."""
    try:
        return locate(*args)
    except ConfigError as error:
        raise InvalidRequest(str(error)) from None
