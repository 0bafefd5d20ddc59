"""Fixtures for the text engine's tests, whose stages run inline."""

from types import SimpleNamespace

import pytest

from omnistage.workers.text import engine
from tests.support import SMOL
from tests.support.text import load_tokenizer, serve


@pytest.fixture(scope="module", autouse=True)
def cached_tokenizers():
    """Loading the tokenizer is half of a tiny model's start, so stages share the loaded ones."""
    loader = SimpleNamespace(from_pretrained=lambda name, **_: load_tokenizer(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "AutoTokenizer", loader)
        yield


@pytest.fixture(scope="package")
def smol():
    """A stage with a trained model, for claims that random weights cannot show."""
    with serve(SMOL, device="cpu", inline=True, max_batch_size=4) as omni:
        yield omni
