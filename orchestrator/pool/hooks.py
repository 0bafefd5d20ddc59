"""The hidden function stage that runs a stage's `when.call`, `unless.call` and `each` functions.

In the orchestrator's process, a busy function would hold up every request."""

import asyncio
import time
from typing import Any

from ...stages.client import ids
from ...stages.options.common import StageOptions
from ...stages.types.function import FunctionOptions
from ...transport.errors import DeadlineExceeded
from ...transport.messages import Submit
from .pool import StagePool
from .stage_request import RequestOwner, StageRequest

CALLS_AT_ONCE = 256
# A call that outruns `step_timeout` fails alone. The process ends only if it then stays
# unresponsive for this long, as when the call holds the GIL.
GRACE_S = 5.0


def hook_options(options: StageOptions) -> FunctionOptions | None:
    """Return the options of a stage's hook stage, or None if the stage names no such function."""
    named: dict[str, Any] = {f"{key}.call": each.call for key, each in options.conditions.items()}
    named |= {f"inputs.{key}.each": edge.each for key, edge in options.edges.items()}
    if not (calls := {option: call for option, call in named.items() if isinstance(call, str)}):
        return None
    return FunctionOptions(
        call="omnistage.workers.function.hooks:Hooks",
        init_kwargs={"calls": calls, "inline": options.inline},
        max_batch_size=CALLS_AT_ONCE,
        inline=options.inline,
        init_timeout=options.init_timeout,
        step_timeout=options.step_timeout and options.step_timeout + GRACE_S,
        heartbeat_timeout=options.heartbeat_timeout,
        max_payload=options.max_payload,
    )


def hook_request(
    owner: RequestOwner,
    stage: str,
    hooks: StagePool,
    *,
    inputs: dict[str, Any],
    limit: float | None,
) -> StageRequest:
    """Return a call to `hooks`, which fails after `limit`, the `step_timeout` of their `stage`."""
    message = Submit(id=next(ids), inputs=inputs, params={}, stream=False)
    call = StageRequest(
        id=message.id,
        owner=owner,
        stage=stage,
        message=message,
        arrived=time.perf_counter(),
        is_hook=True,
    )
    if limit:
        late = DeadlineExceeded(f"{inputs['option']} outran the step_timeout of {limit:g} s")
        call.timer = asyncio.get_running_loop().call_later(limit, hooks.fail, call, late)
    return call
