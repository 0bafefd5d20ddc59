"""Shortens the warm-up of these tests' inline diffusion stages, which no claim here is about."""

from tests.support.painter import short_warm_up  # noqa: F401
