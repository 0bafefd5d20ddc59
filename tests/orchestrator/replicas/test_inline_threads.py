"""Inline stages keep within the caller's own limit on torch's threads."""

import pytest
import torch

from omnistage.orchestrator.replicas import threads
from omnistage.stages.types.function import FunctionOptions


@pytest.mark.parametrize(("inline", "expected"), [(True, 3), (False, 8)])
def test_only_inline_stages_keep_to_the_callers_threads(monkeypatch, inline, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: 8)
    monkeypatch.setattr(threads, "_callers_threads", threads._callers_threads.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    given = []
    threads.ThreadShares([FunctionOptions(call="a:b", inline=inline)]).set_busy(given.append, True)
    assert given == [expected]
