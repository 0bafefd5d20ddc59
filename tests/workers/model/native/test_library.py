"""A text stage needs no C compiler, and compiles its kernels only once if it has one."""

import logging

import pytest

from omnistage.workers.model.native import library
from tests.support.text import answers
from tests.support.text_models import asking, greedy, prompt_of, serving, tiny


@pytest.fixture
def unloaded(native_kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    library.start_loading.cache_clear()
    yield
    library.start_loading.cache_clear()


def test_without_a_compiler_a_stage_gives_the_same_text_and_says_why_it_is_slower(
    unloaded, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("CC", "no-such-compiler")
    model, prompts = tiny(), [prompt_of(9), prompt_of(300, 1)]
    with caplog.at_level(logging.WARNING), serving(model, tmp_path) as omni:
        outputs = answers(omni, *(asking(prompt, 12) for prompt in prompts))
    assert [output.token_ids for output in outputs] == [greedy(model, p, 12) for p in prompts]
    assert "no-such-compiler" in caplog.text


@pytest.mark.system
def test_a_second_process_needs_no_compiler(unloaded, monkeypatch):
    assert library._load()
    monkeypatch.setenv("PATH", "")
    assert library._load()
