"""One tenant's backlog does not shut out another tenant."""

import asyncio

import pytest

from omnistage import InvalidRequest, Orchestrator, Overloaded
from omnistage.stages.queue import spare_slots
from omnistage.workers.runtime.scheduler import Entry, Limits, Need, Scheduler
from tests.support import lines, loads, soon
from tests.support.inline import step

pytestmark = pytest.mark.anyio


def admitted(tenants, limits):
    """Add one request for each letter, with a step after each; return those of the last step."""
    scheduler = Scheduler(limits)
    for id, tenant in enumerate(tenants):
        scheduler.add(Entry(id, Need("key", steps_left=9), tenant=tenant))
        batch = scheduler.next()
    return "".join(sorted(tenants[id] for id in batch))


@pytest.mark.parametrize(
    ("tenants", "running"),
    [
        ("a" * 40, "a" * 16),  # a lone tenant gets the whole batch, and no more
        ("a" * 40 + "b", "a" * 16 + "b"),
        ("a" * 40 + "b" * 40 + "cde", "a" * 16 + "bbcd"),  # a second large one leaves some
        ("abcdefghijklmnopq", "abcdefghijklmnop"),  # nobody holds more than a share
    ],
)
def test_spare_slots_go_only_to_tenants_that_others_would_shut_out(tenants, running):
    assert admitted(tenants, Limits(16, spare=spare_slots(16))) == running


def test_an_engine_without_spare_slots_keeps_to_its_batch_size():
    assert admitted("aaaab", Limits(4)) == "aaaa"
    assert admitted("ab", Limits(1, spare=spare_slots(1))) == "a"


async def test_a_newcomer_passes_another_tenants_backlog_in_every_queue(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    stage = step("held", defaults={"log": log, "gate": gate}, max_batch_size=2)
    async with Orchestrator({"stages": {"f": stage}}) as omni:
        calls = [asyncio.create_task(omni.generate({"value": n}, tenant="a")) for n in range(50)]
        await soon(lambda: len(lines(log)) == 2)
        calls.append(asyncio.create_task(omni.generate({"value": "new"}, tenant="b")))
        await soon(lambda: loads(omni) == [5])
        await omni.rpc("f", "jobs")
        gate.touch()
        await asyncio.gather(*calls)
    order = lines(log)
    assert order.index("new") <= 3
    assert [value for value in order if value != "new"] == list(map(str, range(50)))


async def test_one_tenant_cannot_take_all_of_max_requests(tmp_path):
    async with Orchestrator({"stages": {"f": step("held")}, "max_requests": 4}) as omni:
        request = {"gate": tmp_path / "gate"}
        calls = [asyncio.create_task(omni.generate(request, tenant="a")) for _ in range(4)]
        await soon(lambda: loads(omni) == [4])
        with pytest.raises(Overloaded):
            await omni.generate({}, tenant="a")
        assert (await omni.generate({"value": 1}, tenant="b"))["f"].value == 1
        async with omni.generate_many([{"value": 2}]) as outcomes:  # a tenant of its own
            assert [result["f"].value async for _, result in outcomes] == [2]
        for name in ("tenant", "cache_salt"):
            with pytest.raises(InvalidRequest, match=f"{name}: expected a string"):
                await omni.generate({}, **{name: 5})
        request["gate"].touch()
        await asyncio.gather(*calls)
