"""Importing the user's code that a config names."""

import importlib.util
import sys

import pytest

from tests.support.faults import fragile

pytestmark = pytest.mark.anyio


async def test_a_file_that_the_caller_imports_shadows_none_of_its_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mailbox", raising=False)
    standard = importlib.util.find_spec("mailbox").origin
    (tmp_path / "its_neighbour.py").write_text("def echo(prompt): return prompt")
    (tmp_path / "mailbox.py").write_text("from its_neighbour import echo")
    call = f"{tmp_path}/mailbox.py:echo"
    when = {"from": "request.prompt", "call": call}
    async with fragile("echo", call=call, when=when, inline=True) as omni:
        assert (await omni.generate("fine"))["f"].value == "fine"
    assert importlib.util.find_spec("mailbox").origin == standard
