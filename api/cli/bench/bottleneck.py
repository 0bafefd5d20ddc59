"""Names what limited a load test, from its figures. docs/reference/cli.md lists the rules."""

from typing import Literal

from msgspec import Struct

from .figures import Figures, StageFigures

BUSY = 0.85  # a stage or the load generator is saturated from this utilisation on
BACKLOG = 0.7  # random arrivals queue for this much of the time at about 85% of capacity
LATE_S = 0.02  # a request that leaves this late counts as delayed by the load generator
STALLED = 0.5  # the share of the run for which the load generator may be behind


class Bottleneck(Struct, frozen=True):
    """What limited the run, with the evidence in one or more sentences."""

    kind: Literal["stage", "generator", "max_active", "max_requests", "none", "unknown"]
    stage: str | None
    reason: str


def bottleneck(figures: Figures) -> Bottleneck:
    """Apply the rules in order, and return the first that fits."""
    stages, strain = figures.stages, _strain(figures)
    if not figures.finished:
        return Bottleneck("unknown", None, "No request finished.")
    if any(stage.utilisation is None for stage in stages.values()):
        return Bottleneck("unknown", None, "The server did not report its load after the run.")
    busy = [name for name, stage in stages.items() if (stage.utilisation or 0) >= BUSY]
    # A stage's batch also fills up while it is paused for a slow consumer, which may be a later
    # stage or the load generator, or while it waits for a busy callee. Such a stage is not blamed.
    full = [
        name
        for name, stage in stages.items()
        if stage.backlog >= BACKLOG and not strain
        if not {name, *stage.readers, *stage.calls} & {*busy}
    ]
    if saturated := busy + full:
        # A stage that batches is busy at almost any load. Requests spend most time at the limit.
        name = max(saturated, key=lambda name: stages[name].share)
        reason = _busy(stages[name], figures) if name in busy else _full(stages[name])
        if others := [other for other in saturated if other != name]:
            reason += f" Also busy or full: {', '.join(others)}."
        if strain:
            reason += f" The load generator was at its limit too: {strain}."
        return Bottleneck("stage", name, reason)
    if strain:
        reason = f"It could not keep up: {strain}. The stages may do more than this run shows."
        return Bottleneck("generator", None, reason)
    if figures.entrance_backlog >= BACKLOG:
        waited = f"requests waited to enter the graph for {figures.entrance_backlog:.0%} of the run"
        return Bottleneck("max_active", None, f"No stage was saturated, yet {waited}.")
    if figures.overloaded:
        refused = f"{figures.overloaded} requests were refused as overload"
        return Bottleneck("max_requests", None, f"No stage was saturated, yet {refused}.")
    return Bottleneck("none", None, f"No stage was saturated at this load. {_longest(figures)}")


def _strain(figures: Figures) -> str | None:
    """Return the evidence that the load generator was at its own limit, if there is any."""
    late, latency = figures.lateness, figures.latency
    if late and latency and late.p90 > max(LATE_S, latency.p90 / 10):
        return f"a tenth of the requests left {late.p90 * 1000:.0f} ms late or more"
    if figures.generator_cpu >= BUSY:
        return f"its thread used {figures.generator_cpu:.0%} of a core"
    if figures.generator_stalled >= STALLED:  # on a busy machine it gets no whole core
        return f"its thread was behind for {figures.generator_stalled:.0%} of the run"
    return None


def _busy(stage: StageFigures, figures: Figures) -> str:
    who = f"Its {stage.replicas} replicas were" if (stage.replicas or 1) > 1 else "It was"
    said = f"{who} in a step for {stage.utilisation:.0%} of the run"
    if stage.backlog >= BACKLOG:
        return f"{said}, and requests were queued there for {stage.backlog:.0%} of it."
    more = "a higher max_active" if figures.entrance_backlog >= BACKLOG else "more load"
    return f"{said}. If its batches can grow, {more} will raise throughput."


def _full(stage: StageFigures) -> str:
    return (
        f"Requests were queued there for {stage.backlog:.0%} of the run, though it was in a step "
        f"for only {stage.utilisation:.0%}: its batch slots (max_batch_size for each replica) are "
        f"held by requests that wait, as on an async call.{_caveat(stage)}"
    )


def _longest(figures: Figures) -> str:
    """Say where requests spent the most time."""
    name, stage = max(figures.stages.items(), key=lambda item: item[1].share)
    if figures.outside_share > stage.share:
        return f"Requests spent {figures.outside_share:.0%} of their time outside the pipeline."
    return f"Requests spent {stage.share:.0%} of their time in {name}.{_caveat(stage)}"


def _caveat(stage: StageFigures) -> str:
    """Return a warning that the stage's time may include backpressure from its consumers."""
    readers = " or ".join(stage.readers)
    return f" That includes any pause for {readers} to read its stream." if readers else ""
