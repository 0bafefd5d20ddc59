"""The scheduler's choice of each step's batch, under random arrivals."""

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from omnistage.workers.runtime.scheduler import PATIENCE, Entry, Limits, Need, Scheduler

needs = st.builds(Need, st.sampled_from([None, "a", "b"]), st.integers(1, 5), st.integers(0, 50))
needs |= st.sampled_from([Need(), Need("a")])  # as a function stage shares them


class Serving(RuleBasedStateMachine):
    """Requests arrive, change their needs, block and leave at any step."""

    @initialize(size=st.integers(1, 5), rows=st.integers(1, 8), capacity=st.integers(10, 40))
    def start(self, size, rows, capacity):
        self.limits = Limits(size, rows, lambda ids: sum(self.sizes[id] for id in ids) <= capacity)
        self.scheduler = Scheduler(self.limits)
        self.needs, self.sizes, self.passed_over = {}, {}, {}
        self.admitted = []
        self.arrived = 0

    @rule(need=needs, size=st.integers(0, 10))
    def arrive(self, need, size):
        self.arrived += 1
        self.needs[self.arrived], self.sizes[self.arrived] = need, size
        self.scheduler.add(Entry(self.arrived, need))

    @precondition(lambda self: self.needs)
    @rule(pick=st.integers(0, 100))
    def leave(self, pick):
        id = list(self.needs)[pick % len(self.needs)]
        del self.needs[id]
        self.admitted = [other for other in self.admitted if other != id]
        self.scheduler.remove(id)

    @precondition(lambda self: self.admitted)
    @rule(pick=st.integers(0, 100), need=st.none() | needs)
    def change(self, pick, need):
        id = self.admitted[pick % len(self.admitted)]
        self.needs[id] = need
        self.scheduler.update(id, need)

    @rule(steps=st.integers(1, 30))
    def step(self, steps):
        for id in [id for id in self.needs if id not in self.admitted]:
            more = [*self.admitted, id]
            if len(more) > self.limits.max_batch_size or not self.limits.fits(more):
                break
            self.admitted = more
        able = [id for id in self.admitted if self.needs[id] is not None]
        for _ in range(steps):
            batch = self.scheduler.next()
            assert bool(batch) == bool(able)
            assert len(set(batch)) == len(batch) and set(batch) <= set(able)
            rows = sum(self.needs[id].rows for id in batch)
            if len(batch) > 1:
                (key,) = {self.needs[id].key for id in batch}
                assert key is not None and rows <= self.limits.rows_per_step
            for id in able:
                need = self.needs[id]
                if id not in batch and need.key and need.key == self.needs[batch[0]].key:
                    assert rows + need.rows > self.limits.rows_per_step, "it could have joined"
                self.passed_over[id] = 0 if id in batch else self.passed_over.get(id, 0) + 1
                assert self.passed_over[id] < PATIENCE + self.limits.max_batch_size


TestServing = Serving.TestCase


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 8), st.integers(1, 12)), max_size=10))
def test_growing_requests_stay_within_memory_and_the_least_important_makes_room(requests):
    sizes, holding = {id: size for id, (_, size, _) in enumerate(requests)}, set()
    left = {id: steps for id, (_, _, steps) in enumerate(requests)}

    def preempt(id):
        assert all((requests[id][0], -id) <= (requests[other][0], -other) for other in holding)
        holding.discard(id)

    scheduler = Scheduler(Limits(4, fits=lambda ids: sum(map(sizes.get, ids)) <= 20), preempt)
    for id, (priority, _, _) in enumerate(requests):
        scheduler.add(Entry(id, Need("k"), priority=priority))
    while batch := scheduler.next():
        holding.update(batch)
        assert sum(sizes[id] for id in holding) <= 20
        for id in batch:
            sizes[id], left[id] = sizes[id] + 1, left[id] - 1
            if not left[id]:
                scheduler.remove(id)
                holding.remove(id)
    assert not any(left.values())


def test_a_higher_priority_that_arrives_takes_the_memory_of_a_lower_one():
    preempted = []
    scheduler = Scheduler(Limits(4, fits=lambda ids: len(ids) <= 2), preempted.append)
    for id in (1, 2, 3):
        scheduler.add(Entry(id, Need("k")))
    assert scheduler.next() == [1, 2]
    scheduler.add(Entry(4, Need("k"), priority=1))
    assert scheduler.next() == [4, 1] and preempted == [2]
    scheduler.remove(4)
    assert sorted(scheduler.next()) == [1, 2]


def test_other_requests_get_a_step_between_two_slices_of_long_work():
    scheduler = Scheduler(Limits(4))
    for id in (0, 1):
        scheduler.add(Entry(id, Need("slice", rows=0, yields=True)))
    scheduler.add(Entry(2, Need("step", steps_left=9)))
    assert [scheduler.next() for _ in range(4)] == [[0, 1], [2], [0, 1], [2]]
    scheduler.remove(2)
    assert [scheduler.next() for _ in range(2)] == [[0, 1]] * 2


def test_a_short_job_passes_a_long_one_and_both_end():
    scheduler = Scheduler(Limits(4))
    left, ended = {1: 500, 2: 4}, []
    for id, steps in left.items():
        scheduler.add(Entry(id, Need(f"size {id}", 1, steps)))
    while batch := scheduler.next():
        (id,) = batch
        left[id] -= 1
        scheduler.update(id, Need(f"size {id}", 1, left[id]))
        if not left[id]:
            scheduler.remove(id)
            ended.append((id, left[1]))
    assert ended == [(2, 500), (1, 0)]


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=8))
def test_the_highest_priority_takes_most_steps_and_none_starves(priorities):
    scheduler = Scheduler(Limits(8))
    for id, priority in enumerate(priorities):
        scheduler.add(Entry(id, Need(), priority=priority))
    steps = [scheduler.next()[0] for _ in range((PATIENCE + 1) * len(priorities))]
    assert set(steps) == set(range(len(priorities)))
    assert sum(priorities[id] < max(priorities) for id in steps) <= len(priorities)


def test_a_request_that_must_run_alone_waits_for_the_others_and_then_they_for_it():
    scheduler = Scheduler(Limits(8))
    scheduler.add(Entry(1, Need("k")))
    assert scheduler.next() == [1]
    scheduler.add(Entry(3, Need("k")))
    scheduler.add(Entry(2, Need("k"), alone=True))
    for id in (1, 2, 3):
        assert scheduler.next() == [id]
        scheduler.remove(id)


@given(st.lists(st.frozensets(st.sampled_from("pabcd"), max_size=2), max_size=12))
def test_admitted_requests_adapters_fit_beside_the_pinned_ones_and_all_get_their_turn(choices):
    scheduler = Scheduler(Limits(8, adapters=3, pinned=frozenset("p")))
    for id, choice in enumerate(choices):
        scheduler.add(Entry(id, Need("all"), adapters=choice))
    order = []
    while batch := scheduler.next():
        assert len({"p"}.union(*(choices[id] for id in batch))) <= 3
        order.append(min(batch))
        scheduler.remove(min(batch))
    assert order == list(range(len(choices)))
