"""Shortens the warm-up of these tests' diffusion stages."""

import pytest

from tests.support.diffusion import without_coder_trial


@pytest.fixture(autouse=True)
def short_warm_up():
    """Applies to the stages that a test starts. A module's shared stages warm up in full."""
    with without_coder_trial():
        yield
