"""A launcher needs only a class and an entry in the table."""

import sys

import pytest

from omnistage import ConfigError, Orchestrator
from omnistage.stages.launch import inline
from omnistage.stages.options.launch import LAUNCHERS
from tests.support import one

pytestmark = pytest.mark.anyio


async def test_the_class_in_the_table_is_prepared_once_and_launches_every_replica(monkeypatch):
    calls = []

    class Recording(inline.InlineLauncher):
        @classmethod
        async def prepare(cls, stages):
            calls.append([options.replicas for options in stages])

        def start(self):
            calls.append(self.load.label)
            return super().start()

    monkeypatch.setattr(inline, "Recording", Recording, raising=False)
    monkeypatch.setitem(LAUNCHERS, "process", "inline:Recording")
    async with Orchestrator(one("echo", step_timeout=None, replicas=2)) as omni:
        assert (await omni.generate("x"))["f"].value == "x"
    assert calls == [[2], "f:0", "f:1"]


async def test_a_launcher_whose_library_is_missing_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "omnistage.stages.launch.ray", raising=False)
    with pytest.raises(ConfigError, match=r"launcher: ray is not installed.*the extra `ray`"):
        await Orchestrator(one("echo", launcher="ray")).start()
