"""Shortens the warm-up of these tests' diffusion stages."""

from tests.support.painter import short_warm_up

__all__ = ["short_warm_up"]
