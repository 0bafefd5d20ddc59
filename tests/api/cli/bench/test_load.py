"""When the load generator sends its requests."""

import asyncio
import itertools
import time

import numpy as np
import pytest

from omnistage.cli.bench.load import LoadGenerator, Plan, arrivals
from omnistage.cli.run.rows import Row


def test_arrivals_are_a_poisson_process_that_the_seed_fixes():
    times = list(itertools.islice(arrivals(50, seed=1), 20_000))
    gaps = np.diff(times)
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.03)
    assert gaps.std() == pytest.approx(1 / 50, rel=0.03)
    assert times[:9] == list(itertools.islice(arrivals(50, seed=1), 9))
    assert times[:9] != list(itertools.islice(arrivals(50, seed=2), 9))


class Gate:
    """Answers nothing until it holds `count` requests."""

    def __init__(self, count, stall=0):
        self.count, self.stall, self.full = count, stall, asyncio.Event()
        self.held = self.most = 0
        self.got = []

    async def send(self, row, seed, sample):
        time.sleep(self.stall * (not self.got))
        self.got.append((row.id, seed))
        self.held += 1
        self.most = max(self.most, self.held)
        if self.held == self.count:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0)
        self.held -= 1


ROWS = [Row("a", True, {}, {}, None, ""), Row("b", True, {}, {}, 7, "")]


@pytest.mark.anyio
async def test_a_rate_waits_for_no_answer_and_a_stall_counts_against_the_requests_it_delays():
    plan = Plan(rate=1000, requests=50, seed=3, timeout=30)
    gate = Gate(50, stall=0.2)
    load = LoadGenerator(gate.send, ROWS, plan)
    await load.send_all()
    assert gate.most == 50 and load.run.stalled_s > 0.1
    samples = sorted(load.run.samples, key=lambda each: each.due)
    offsets = [each.due - samples[0].due for each in samples]
    assert offsets == pytest.approx(list(itertools.islice(arrivals(1000, 3), 50)), abs=1e-6)
    assert all(each.sent >= each.due for each in samples)
    assert samples[-1].sent - samples[-1].due >= 0.2 - offsets[-1] > 0.1


@pytest.mark.anyio
async def test_a_concurrency_is_held_and_the_prompts_take_turns():
    plan = Plan(concurrency=4, requests=10, seed=0, timeout=30)
    gate = Gate(4)
    await LoadGenerator(gate.send, ROWS, plan).send_all()
    assert gate.most == 4 and [id for id, _ in gate.got] == ["a", "b"] * 5
    assert {seed for id, seed in gate.got if id == "b"} == {7}
    assert len({seed for id, seed in gate.got if id == "a"}) == 5
