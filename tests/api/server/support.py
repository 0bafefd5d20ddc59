"""Moved to tests/support/server.py."""

from tests.support.server import serving

__all__ = ["serving"]
