"""A reader keeps its private mapping of a segment from one value to the next."""

import os
import sys

import pytest
from msgspec import structs

from omnistage.transport.values import shared_memory as segments
from omnistage.transport.values.shared_memory import MIN_BYTES, Borrower, Pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs memfd")


@pytest.fixture
def pool():
    yield (pool := Pool())
    pool.close()


@pytest.fixture
def mappings(monkeypatch):
    stock, made = segments._private_mapping, []
    monkeypatch.setattr(segments, "_private_mapping", lambda loan: made.append(loan) or stock(loan))
    return made


def passed_on(pool, fill, size=MIN_BYTES, maker=None):
    """In the one segment that the pool has to spare."""
    loan, target = pool.lend(size)
    target[:] = fill
    pool.take_back([loan.fd])
    return structs.replace(loan, passed_on=True, maker=maker or os.getpid())


def test_it_is_mapped_again_only_after_a_write_or_for_a_larger_value(pool, mappings):
    reader = Borrower()

    def read(fill, size=MIN_BYTES, write=False):
        view = reader.view(passed_on(pool, fill, size))
        assert len(view) == size and (view == fill).all()
        if write:
            view[-1] = 0
        return len(mappings)

    assert [read(1), read(2), read(3, write=True), read(4), read(5)] == [1, 1, 1, 2, 2]
    assert [read(6, 2 * MIN_BYTES), read(7), read(8, 2 * MIN_BYTES)] == [3, 3, 3]


def test_two_readers_in_one_process_do_not_share_a_mapping(pool):
    reader = Borrower()
    assert reader.view(passed_on(pool, 1)).all()
    loan = passed_on(pool, 2)
    first, second = reader.view(loan), reader.view(loan)
    first[:] = 0
    assert (second == 2).all()


def test_a_dead_makers_segment_is_let_go_when_a_new_one_comes(pool):
    def is_mapped(loan):
        with open("/proc/self/maps") as maps:
            return any(f" {loan.inode} " in line and " rw-p " in line for line in maps)

    reader, other = Borrower(), Pool()
    old = passed_on(other, 1, maker=2**22 + 1)  # above the highest pid
    assert reader.view(old).all() and is_mapped(old)
    other.close()
    assert reader.view(new := passed_on(pool, 2)).all()
    assert is_mapped(new) and not is_mapped(old)
