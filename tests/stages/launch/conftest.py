"""Fixtures for the tests of launchers and links."""

import asyncio

import pytest


@pytest.fixture
async def skip_ahead(monkeypatch):
    """A function that moves the event loop's clock forward, so that no test waits for a timeout."""
    loop = asyncio.get_running_loop()

    async def skip(seconds):
        earlier = loop.time
        monkeypatch.setattr(loop, "time", lambda: earlier() + seconds)
        await asyncio.sleep(0.01)  # The timers that are now due run first.

    return skip
