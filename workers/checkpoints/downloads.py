"""Tells the orchestrator while a hub download runs, so that `init_timeout` does not count it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import BaseFileLock

from ...transport.channel import Channel
from ...transport.messages import Downloading


@contextmanager
def reporting_downloads(channel: Channel) -> Iterator[None]:
    """Send Downloading when the first download begins, and when the last one ends.

    huggingface_hub takes a file lock for each download, or waits on it while another process
    downloads. Watching those locks covers any loader, without importing the hub client before
    a user's module has had the chance to configure it."""
    acquire, release = BaseFileLock.acquire, BaseFileLock.release
    held: set[str] = set()
    guard = threading.RLock()  # Downloads run on many threads, and a socket is not thread-safe.
    loading = True

    def note(lock: BaseFileLock, wanted: bool) -> None:
        path = lock.lock_file
        with guard:
            if loading and ("/.locks/" in path or "/huggingface/download/" in path):
                before = bool(held)
                (held.add if wanted else held.discard)(path)
                if bool(held) != before:
                    channel.send_now(Downloading(bool(held)))

    def noted_acquire(lock: BaseFileLock, *args: Any, **kwargs: Any) -> Any:
        note(lock, True)
        return acquire(lock, *args, **kwargs)

    def noted_release(lock: BaseFileLock, force: bool = False) -> None:
        if lock.is_locked:
            note(lock, False)
        release(lock, force)

    patched: Any = BaseFileLock
    patched.acquire, patched.release = noted_acquire, noted_release
    try:
        yield
    finally:
        with guard:
            loading = False
        patched.acquire, patched.release = acquire, release
