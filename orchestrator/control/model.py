"""The calls that change a running stage's model: sleep, weights and its pipeline."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...stages.options.common import located_code
from ...transport.errors import InvalidRequest, unknown
from ..config.arguments import checked_integer, numbers
from ..pipeline import Pipeline
from ..pool.pool import StagePool
from ..replicas.desired_state import TAGS
from ..results import PipelineSwap, SleepAck, WeightUpdate
from .change import Change
from .rpc import as_request, check_awake, in_turn, offering, passed
from .weights import WeightSource, spool_weights, versions_of


async def sleep(
    pipeline: Pipeline, stage: str, level: int = 1, *, timeout: float
) -> list[SleepAck]:
    """Finishes the requests that were made before it, and refuses later ones. Level 1 moves
    the weights to the CPU, and level 2 discards them."""
    own = offering(pipeline, stage, "sleep")
    desired, asked = own.desired, checked_integer("level", level, 1, 2)

    async def work(change: Change) -> list[SleepAck]:
        level = max(asked, desired.level) if "weights" in desired.asleep else asked

        def commit() -> None:
            desired.level = level
            desired.asleep = set(TAGS if "kv_cache_bytes" in own.ready.methods else TAGS[:1])

        desired.refuses_from = min(desired.refuses_from, next(numbers))
        try:
            await passed(own, change, list(pipeline.admission.requests.values()))
            answers = await change.apply(
                "sleep", [level], commit, drain=True, can_tear=True, answer_from=None
            )
        finally:
            if not desired.asleep:
                desired.refuses_from = math.inf
        return _acks(own, answers)

    return await in_turn(own, timeout, work)


async def wake_up(
    pipeline: Pipeline, stage: str, tags: Iterable[str] | None = None, *, timeout: float
) -> list[SleepAck]:
    """`tags` are of "weights" and "kv_cache"; the stage serves once neither sleeps."""
    own = offering(pipeline, stage, "wake_up")
    desired = own.desired
    wanted = TAGS if tags is None else list(tags) if _is_many(tags) else [tags]
    for tag in wanted or [None]:
        if tag not in TAGS:
            raise InvalidRequest(f"tags: {unknown('tag', tag, TAGS)}")

    def commit() -> None:
        desired.asleep.difference_update(wanted)
        if not desired.asleep:
            desired.refuses_from = math.inf

    async def work(change: Change) -> list[SleepAck]:
        due = [tag for tag in TAGS if tag in wanted and tag in desired.asleep]
        return _acks(own, await change.apply("wake_up", [due], commit, answer_from=None))

    return await in_turn(own, timeout, work)


async def update_weights(
    pipeline: Pipeline,
    stage: str,
    weights: WeightSource,
    *,
    component: str | None = None,
    version: int | str | None = None,
    timeout: float,
) -> list[WeightUpdate]:
    """`weights` is a safetensors file, a folder of them, or tensors by name. Running requests
    finish on the old weights, and waiting ones get the new."""
    own = offering(pipeline, stage, "update_weights")
    desired, max_payload = own.desired, int(own.options.max_payload)
    if version is not None and not isinstance(version, str):
        version = checked_integer("version", version, 0, 2**63 - 1)
    if not isinstance(component, str | None):
        raise InvalidRequest(f"component: expected a name, got {component!r}")
    versions = versions_of(weights)

    async def work(change: Change) -> list[WeightUpdate]:
        last = desired.version if isinstance(desired.version, int) else desired.updates
        new = last + 1 if version is None else version
        with desired.spool.folder() as folder:
            names, files = await spool_weights(change, weights, component, folder, max_payload)
            if versions_of(weights) != versions:  # some may be old values, and some new
                raise InvalidRequest(
                    "nothing was loaded: the weights changed while they were being read. "
                    "Leave them alone until update_weights returns, or pass copies"
                )
            answers = await change.apply(
                "update_weights",
                [files, new],
                lambda: desired.set_weights(files, new),
                drain=True,
                can_tear=True,
            )
        return [WeightUpdate(stage, replica, new, names) for replica in answers]

    return await in_turn(own, timeout, work)


async def swap_pipeline(
    pipeline: Pipeline,
    stage: str,
    pipeline_class: str,
    *,
    warmup: str | Mapping[str, Any] | None = None,
    timeout: float,
) -> list[PipelineSwap]:
    """Serves the loaded components through another class: diffusers', or ./file.py:Name."""
    own = offering(pipeline, stage, "swap_pipeline")
    if not isinstance(pipeline_class, str) or not isinstance(warmup, str | Mapping | None):
        raise InvalidRequest("expected a class's name, and as `warmup` a request")
    if not pipeline_class.isidentifier():
        pipeline_class = as_request(located_code, "pipeline_class", pipeline_class, Path.cwd())
    args = [pipeline_class, warmup]

    def commit() -> None:
        own.desired.set_pipeline(args)

    async def work(change: Change) -> list[PipelineSwap]:
        check_awake(own, "swap_pipeline")
        answers = await change.apply("swap_pipeline", args, commit, drain=True)
        return [PipelineSwap(stage, replica, **each) for replica, each in answers.items()]

    return await in_turn(own, timeout, work)


def _is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _acks(stage: StagePool, answers: dict[int, Any]) -> list[SleepAck]:
    asleep = [tag for tag in TAGS if tag in stage.desired.asleep]
    acks = []
    for index, ranks in answers.items():
        device = ",".join(dict.fromkeys(each.pop("device") for each in ranks))
        sums = {name: sum(each[name] for each in ranks) for name in ranks[0]}
        acks.append(SleepAck(stage.name, index, device, asleep=asleep, **sums))
    return acks
