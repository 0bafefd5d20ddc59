"""The folder of the result cache, also under several writers and kills."""

import hashlib
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from omnistage.orchestrator.cache.store import Store
from tests.support import eventually

BLOCK = 4096
WRITER = """
import hashlib, itertools, os, sys
from pathlib import Path
from omnistage.orchestrator.cache.store import Store

store = Store(Path(sys.argv[1]), 50 * 4096)
for _ in itertools.count():
    data = os.urandom(9000)
    store.put(hashlib.sha256(data).hexdigest(), data, 60)
"""


def key(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


def held(folder):
    return sum(-(-path.stat().st_size // BLOCK) * BLOCK for path in folder.glob("*/*.result"))


def test_the_least_recently_used_entries_make_room_and_other_files_stay(tmp_path, monkeypatch):
    store, clock = Store(tmp_path, 10 * BLOCK), iter(range(10**6))
    (tmp_path / "ab").mkdir()
    (foreign := tmp_path / "ab" / "mine.result").touch()
    touch = os.utime
    monkeypatch.setattr("os.utime", lambda path: touch(path, (0, 2**32 + next(clock))))
    for number in range(30):
        store.put(key(number), b"x" * BLOCK, 0)
        assert store.get(key(number)) and store.get(key(0))
        assert held(tmp_path) <= 10 * BLOCK
    assert store.get(key(1)) is None and store.get(key(28)) and foreign.exists()


def test_an_entry_that_is_larger_than_the_store_evicts_nothing(tmp_path):
    store = Store(tmp_path, 2 * BLOCK)
    store.put(key(0), b"small", 0)
    store.put(key(1), bytes(3 * BLOCK), 0)
    assert (store.get(key(0)), store.get(key(1))) == (b"small", None)


def test_a_writer_that_keeps_its_turn_stops_no_reader(tmp_path):
    store = Store(tmp_path, 10 * BLOCK)
    store.put(key(0), b"a", 0)
    with FileLock(tmp_path / ".omnistage-lock"):
        assert store.get(key(0)) == b"a"
        with pytest.raises(OSError, match="could not be acquired"):
            store.put(key(1), b"b", 0.01)


def test_writers_that_are_killed_leave_whole_entries_within_the_size(tmp_path):
    for _ in range(3):
        before = {*tmp_path.glob("*/*.result")}
        writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(2)]
        try:
            eventually(lambda: len({*tmp_path.glob("*/*.result")} - before) > 10)  # noqa: B023
        finally:
            for writer in writers:
                writer.kill()
        assert [writer.wait() for writer in writers] == [-9, -9]
        assert held(tmp_path) <= min(
            50 * BLOCK, int((tmp_path / ".omnistage-size").read_text() or 2**30)
        )
        for path in tmp_path.glob("*/*.result"):
            assert hashlib.sha256(path.read_bytes()).hexdigest() == path.stem
