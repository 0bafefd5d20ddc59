"""The order in which the fair queue serves priorities and tenants."""

from hypothesis import given
from hypothesis import strategies as st

from omnistage.stages.queue import PATIENCE, FairQueue, TenantShares


@given(st.lists(st.integers(-2, 2) | st.none(), max_size=200))
def test_a_queue_goes_by_priority_and_the_oldest_never_starves(moves):
    queue, waiting, passed = FairQueue(), {}, 0
    for id, priority in enumerate(moves):
        if priority is not None:
            queue.add(id, id, priority)
            waiting[id] = priority
        elif waiting:
            first = queue.first()
            assert queue.pop() == first
            assert first in (min(waiting), max(waiting, key=waiting.get))
            passed = 0 if first == min(waiting) else passed + 1
            assert passed <= PATIENCE
            del waiting[first]
        assert len(queue) == len(waiting)


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from("ab")), max_size=6))
def test_popping_all_at_once_keeps_the_order(items):
    at_once, one_by_one = FairQueue(), FairQueue()
    for id, (priority, tenant) in enumerate(items):
        at_once.add(id, id, priority, tenant)
        one_by_one.add(id, id, priority, tenant)
    assert list(at_once.pop_all()) == [one_by_one.pop() for _ in items]
    assert not at_once and not list(at_once)


def test_a_queue_serves_the_tenant_that_holds_least_and_keeps_each_tenants_order():
    shares = TenantShares()
    queue, served = FairQueue(shares), []
    shares.take("a"), shares.take("a")
    for id, tenant in enumerate("aaabbbc"):
        queue.add(id, (tenant, id), 0, tenant)
    queue.add(7, ("a", 7), 1, "a")
    while queue:
        served.append(queue.pop())
        shares.take(served[-1][0])
    assert [id for _, id in served] == [7, 3, 6, 4, 5, 0, 1, 2]
