"""Fixtures for the diffusion engine's tests."""

import pytest

from tests.support.diffusion import without_coder_trial


@pytest.fixture(scope="module")
def no_coder_trial():
    """Shorten the warm-ups of a module that claims nothing about merged encoders or decoders."""
    with without_coder_trial():
        yield


@pytest.fixture
def small_edits(monkeypatch):
    """Qwen-Image-Edit scales every input to a megapixel, which makes a test many times slower."""
    module = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus"
    monkeypatch.setattr(f"{module}.VAE_IMAGE_SIZE", 256 * 256)
