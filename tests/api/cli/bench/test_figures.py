"""The figures and the bottleneck, computed from given times."""

import pytest

from omnistage.cli.bench.bottleneck import bottleneck
from omnistage.cli.bench.figures import Failure, Figures, Node, Run, Sample, Times
from omnistage.orchestrator.observe.load import StageLoad

CHAIN = [Node("a", []), Node("b", ["a"])]


def times(began, queue, run, first=None, entrance=0):
    return Times(began, began + queue + run, first, entrance + queue, run)


def sample(sent, late=0, outside=0, **stages):
    ended = sent + max(each.ended_s for each in stages.values()) + outside
    return Sample(sent - late, sent, ended, stages=stages)


def measured(samples, busy_s, nodes=CHAIN, replicas=1, cpu_s=0, stalled_s=0):
    """Return the figures of a run of 10 s, on stages that had taken other steps before it."""
    idle = {"queued": 0, "running": 0, "batch": 0, "replicas": ["ready"] * replicas}
    run = Run(samples, seconds=10, cpu_s=cpu_s, stalled_s=stalled_s)
    for name, seconds in busy_s.items():
        run.before[name] = StageLoad(steps=7, stepped=9, busy_s=100, **idle)
        run.after[name] = StageLoad(steps=17, stepped=34, busy_s=100 + seconds, **idle)
    return Figures(run, nodes)


def verdict(*arguments, **options):
    found = bottleneck(measured(*arguments, **options))
    return found.stage or found.kind


def each_second(**stages):
    return [sample(second, **stages) for second in range(10)]


def test_percentiles_and_rates_count_only_the_requests_that_finished():
    samples = [sample(0, a=times(0, 0, n / 100, first=n / 1000)) for n in range(1, 101)]
    for each in samples:
        each.tokens = {"a": 3}
    for kind, message in [("overloaded", "")] * 3 + [("stage_error", "x"), ("stage_error", "y")]:
        samples.append(Sample(0, 0, 9, tokens={"a": 50}, failure=Failure(kind, message)))
    got = measured(samples, {"a": 4}, CHAIN[:1], replicas=2)
    assert (got.latency.p50, got.latency.p90, got.latency.p99) == (0.5, 0.9, 0.99)
    assert (got.finished, got.requests_per_s, got.tokens_per_s) == (100, 10, 30)
    assert got.overloaded == 3
    assert {kind: (f.count, f.example) for kind, f in got.failed.items()} == {
        "stage_error": (2, "x")
    }
    stage = got.stages["a"]
    assert (stage.mean_batch, stage.utilisation, stage.first_token.p90) == (2.5, 0.2, 0.09)


def test_the_wait_for_admission_is_not_charged_to_the_first_stage():
    samples = each_second(a=times(5, 0, 0.1, entrance=5), b=times(5.1, 1, 1))
    got = measured(samples, {"a": 1, "b": 0})
    assert got.entrance.p50 == 5 and got.stages["a"].backlog == 0
    assert got.stages["a"].queue.p99 == pytest.approx(0)
    assert bottleneck(got).stage == "b"


def test_a_wait_that_the_stage_did_not_see_is_still_queueing():
    unseen = Times(began_s=0, ended_s=2, first_s=None, queue_s=0, run_s=0.5)
    assert measured([sample(0, a=unseen)], {"a": 1}, CHAIN[:1]).stages["a"].queue.p50 == 1.5


def test_replicas_share_the_work_of_a_stage():
    samples = each_second(a=times(0, 0, 0.1), b=times(0.1, 0, 0.95))
    assert verdict(samples, {"a": 1, "b": 9.5}) == "b"
    assert verdict(samples, {"a": 1, "b": 9.5}, replicas=2) == "none"


def test_a_full_async_stage_outranks_one_that_is_busy_with_small_batches():
    samples = each_second(a=times(0, 0, 1), b=times(1, 4, 1))
    found = bottleneck(measured(samples, {"a": 9.9, "b": 0.01}))
    assert found.stage == "b" and "max_batch_size" in found.reason
    assert "Also busy or full: a" in found.reason


def test_a_slow_async_stage_with_room_is_no_bottleneck_but_is_pointed_out():
    samples = each_second(a=times(0, 0, 1), b=times(1, 0, 3))
    found = bottleneck(measured(samples, {"a": 1, "b": 0}))
    assert found.kind == "none" and "75% of their time in b" in found.reason


def test_a_producer_that_is_paused_for_its_reader_is_not_blamed():
    samples = each_second(a=times(0, 5, 3), b=times(5.1, 0, 3.1))
    assert verdict(samples, {"a": 0.1, "b": 9.9}) == "b"


def test_a_reader_that_waits_for_its_producer_is_not_blamed():
    samples = each_second(a=times(0, 1, 3), b=times(1.1, 2, 3))
    assert verdict(samples, {"a": 0, "b": 0.1}) == "a"


def test_the_summed_queues_of_items_do_not_count_as_a_longer_backlog():
    items = Times(began_s=0.1, ended_s=0.3, first_s=None, queue_s=5, run_s=0.2)
    nodes = [Node("a", []), Node("b", ["a"], each=True)]
    got = measured(each_second(a=times(0, 0, 0.1), b=items), {"a": 1, "b": 2}, nodes)
    assert got.stages["b"].backlog == pytest.approx(0.2) and bottleneck(got).kind == "none"


def test_a_load_generator_at_its_limit_is_named_or_admitted():
    stages = {"a": times(0, 1, 0.1), "b": times(1.1, 0, 0.1)}
    idle, busy = {"a": 1, "b": 1}, {"a": 1, "b": 9.9}
    assert verdict(each_second(**stages), idle) == "a"
    assert verdict(each_second(**stages), idle, cpu_s=9.5) == "generator"
    assert verdict(each_second(**stages), idle, cpu_s=4, stalled_s=8) == "generator"
    assert verdict(each_second(late=2, **stages), idle) == "generator"
    found = bottleneck(measured(each_second(late=2, **stages), busy))
    assert found.stage == "b" and "2000 ms late" in found.reason


def test_limits_outside_the_stages_are_named():
    idle, quick = {"a": 1, "b": 1}, {"a": times(0, 0, 0.1), "b": times(0.1, 0, 0.1)}
    held = each_second(a=times(2, 0, 0.1, entrance=2), b=times(2.1, 0, 0.1))
    assert verdict(held, idle) == "max_active"
    refused = Sample(0, 0, 0, failure=Failure("overloaded", ""))
    assert verdict([*each_second(**quick), refused], idle) == "max_requests"
    assert verdict([refused], idle) == "unknown"
    found = bottleneck(measured(each_second(outside=0.8, **quick), idle))
    assert found.kind == "none" and "80% of their time outside" in found.reason
