"""Fixtures for the text engine's tests, whose stages run inline."""

from types import SimpleNamespace

import pytest

from omnistage.workers.text import engine
from tests.support.text import load_tokenizer


@pytest.fixture(scope="module", autouse=True)
def cached_tokenizers():
    """Loading the tokenizer is half of a tiny model's start, so stages share the loaded ones."""
    loader = SimpleNamespace(from_pretrained=lambda name, **_: load_tokenizer(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "AutoTokenizer", loader)
        yield
