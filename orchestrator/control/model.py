"""Changes a running stage's model: sleep and wake-up, new weights, or another pipeline class."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...stages.options.common import located_code
from ...transport.calls import Sleep, SwapPipeline, UpdateWeights, WakeUp
from ...transport.errors import InvalidRequest, unknown
from ..config.arguments import checked_integer, numbers
from ..pool.change import Change, located
from ..replicas.desired_state import TAGS
from ..results import PipelineSwap, SleepAck, WeightUpdate
from .weights import WeightSource, spool_weights, versions_of


async def sleep(change: Change, level: int) -> list[SleepAck]:
    """Refuse new requests, let the earlier ones pass, and put the stage to sleep."""
    change.require(Sleep)
    pool, level = change.pool, checked_integer("level", level, 1, 2)
    desired = pool.desired

    async def work() -> list[SleepAck]:
        deepest = max(level, desired.sleep_level) if "weights" in desired.asleep else level
        desired.refuses_from = min(desired.refuses_from, next(numbers))
        try:
            await change.let_pass()
            return _acks(change, await change.apply(Sleep(deepest, answer_from=None), drain=True))
        finally:
            if not desired.asleep:
                desired.refuses_from = math.inf

    return await change.in_turn(work)


async def wake_up(change: Change, tags: Iterable[str] | None) -> list[SleepAck]:
    """Wake what `tags` name, or everything. The stage serves again once nothing is asleep."""
    change.require(WakeUp)
    pool, tags = change.pool, TAGS if tags is None else tags
    is_many = isinstance(tags, Iterable) and not isinstance(tags, str)
    wanted: list[Any] = list(tags) if is_many else [tags]
    for tag in wanted or [None]:
        if tag not in TAGS:
            raise InvalidRequest(f"tags: {unknown('tag', tag, TAGS)}")

    async def work() -> list[SleepAck]:
        due = [tag for tag in TAGS if tag in wanted and tag in pool.desired.asleep]
        return _acks(change, await change.apply(WakeUp(due, answer_from=None)))

    return await change.in_turn(work)


def _acks(change: Change, answers: dict[int, Any]) -> list[SleepAck]:
    """Sum each replica's answers over its ranks."""
    asleep = [tag for tag in TAGS if tag in change.pool.desired.asleep]
    acks = []
    for index, ranks in answers.items():
        device = ",".join(dict.fromkeys(each.pop("device") for each in ranks))
        sums = {name: sum(each[name] for each in ranks) for name in ranks[0]}
        acks.append(SleepAck(change.stage, index, device, asleep=asleep, **sums))
    return acks


async def update_weights(
    change: Change, weights: WeightSource, *, component: str | None, version: int | str | None
) -> list[WeightUpdate]:
    """Copy new weights to the spool while the stage serves, then drain it and load them."""
    change.require(UpdateWeights)
    stage, desired = change.stage, change.pool.desired
    if version is not None and not isinstance(version, str):
        version = checked_integer("version", version, 0, 2**63 - 1)
    if not isinstance(component, str | None):
        raise InvalidRequest(f"component: expected a name, got {component!r}")
    versions = versions_of(weights)

    async def work() -> list[WeightUpdate]:
        last = desired.version if isinstance(desired.version, int) else desired.updates
        new = last + 1 if version is None else version
        with desired.spool.folder() as folder:
            names, files = await spool_weights(change, weights, component, folder)
            if versions_of(weights) != versions:  # The copy may mix old values with new ones.
                raise InvalidRequest(
                    "nothing was loaded: the weights changed while they were being read. "
                    "Leave them alone until update_weights returns, or pass copies"
                )
            answers = await change.apply(UpdateWeights(files, new), drain=True)
        return [WeightUpdate(stage, replica, new, names) for replica in answers]

    return await change.in_turn(work)


async def swap_pipeline(
    change: Change, pipeline_class: str, *, warmup: str | Mapping[str, Any] | None
) -> list[PipelineSwap]:
    """Drain a diffusion stage, and serve its loaded components through another class."""
    change.require(SwapPipeline)
    if not isinstance(pipeline_class, str) or not isinstance(warmup, str | Mapping | None):
        raise InvalidRequest("expected a class's name, and as `warmup` a request")
    if not pipeline_class.isidentifier():
        pipeline_class = located(located_code, "pipeline_class", pipeline_class, Path.cwd())

    async def work() -> list[PipelineSwap]:
        change.check_awake(SwapPipeline.method)
        answers = await change.apply(SwapPipeline(pipeline_class, warmup), drain=True)
        return [PipelineSwap(change.stage, index, **each) for index, each in answers.items()]

    return await change.in_turn(work)
