"""Fixtures for the diffusion engine's tests."""

import pytest

from tests.support.diffusion import without_coder_trial


@pytest.fixture(scope="module")
def no_coder_trial():
    """Shorten the warm-ups of a module that claims nothing about merged encoders or decoders."""
    with without_coder_trial():
        yield
