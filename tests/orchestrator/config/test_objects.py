"""Configs that are written in Python, with classes of options and with callables."""

import functools
import os
import signal
import subprocess
import sys
import threading

import pytest

from omnistage import (
    Condition,
    ConfigError,
    DiffusionOptions,
    Edge,
    FunctionOptions,
    InvalidRequest,
    PipelineConfig,
    StageError,
    SyncOrchestrator,
    TextOptions,
    WorkerExtension,
    rpc_method,
)
from omnistage.options import Placement, Route, Routes, ServeOptions, TeaCache
from omnistage.orchestrator.config.schema import load_config
from tests.support import PAINTER, STEPS, pids

SCRIPT = """
from omnistage import SyncOrchestrator

MARK = "!"

def shout(prompt):
    return prompt.upper() + MARK

with SyncOrchestrator({"stages": {"f": {"type": "function", "call": shout}}}) as omni:
    print(omni.generate("hi")["f"].value)
"""


def test_classes_of_options_give_the_same_config_as_mappings():
    typed = PipelineConfig(
        stages={
            "w": TextOptions(model="a/b", per_replica=[Placement(device="cpu")] * 2),
            "p": DiffusionOptions(
                model=str(PAINTER),
                inputs={"prompt": Edge("w.text", stream="sentence", each=True)},
                when=Condition("request.paint", equals=False),
                cache=TeaCache(),
                step_timeout=None,
                defaults={"n": 2},
            ),
        },
        serve=ServeOptions(routes=Routes(chat=False, images=Route(stage="p"))),
        max_active=3,
    )
    painter = {
        "type": "diffusion",
        "model": PAINTER,
        "inputs": {"prompt": {"from": "w.text", "stream": "sentence", "each": True}},
        "when": {"from": "request.paint", "equals": False},
        "cache": {"type": "tea"},
        "step_timeout": None,
        "defaults": {"n": 2},
    }
    plain = {
        "stages": {
            "w": {"type": "text", "model": "a/b", "per_replica": [{"device": "cpu"}] * 2},
            "p": painter,
        },
        "serve": {"routes": {"chat": False, "images": {"stage": "p"}}},
        "max_active": 3,
    }
    ours, theirs = load_config(typed), load_config(plain)
    assert (ours.stages, ours.serve, ours.max_active) == (theirs.stages, theirs.serve, 3)
    assert ours.stages["w"].replicas == 2


def test_a_class_of_options_is_checked_as_a_mapping_is():
    with pytest.raises(ConfigError, match=r"stages\.f\.replicas: expected `int` >= 1"):
        load_config({"stages": {"f": FunctionOptions(call=f"{STEPS}:echo", replicas=0)}})


def test_closures_lambdas_classes_and_instances_run_in_processes_and_outlast_a_death():
    offset = 10

    def add(n):
        return n + offset

    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, n):
            return n * self.factor

        def set(self, factor):
            self.factor = factor

    class Where(WorkerExtension):
        @rpc_method
        def pid(self):
            return os.getpid()

    doubled = Edge("add.value", transform=lambda n: 2 * n)
    stages = {
        "add": add,
        "kind": FunctionOptions(call=Scaled, init_kwargs={"factor": 3}, inputs={"n": doubled}),
        "instance": FunctionOptions(call=Scaled(5), worker_extension=Where),
        "each": FunctionOptions(
            call=functools.partial(lambda n, m: n + m, m=1),
            inputs={"n": Edge("request.n", each=lambda n: [n, n + 1])},
        ),
        "never": FunctionOptions(call=add, when=Condition("request.n", call=lambda n: n < 0)),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        omni.rpc("instance", "set", 7)
        assert omni.rpc("instance", "pid") == pids(omni, "instance") != [os.getpid()]
        for stage in ("add", "instance"):
            os.kill(pids(omni, stage)[0], signal.SIGKILL)
        result = omni.generate({"n": 1})
    assert [result[name].value for name in ("add", "kind", "instance")] == [11, 66, 7]
    assert [item.value for item in result["each"]] == [2, 3] and result.skipped == ["never"]


def test_a_script_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, script], text=True, timeout=100) == "HI!\n"


def test_requests_and_results_are_never_pickled():
    with SyncOrchestrator({"stages": {"f": lambda value: value or len}}) as omni:
        with pytest.raises(InvalidRequest, match="cannot be sent"):
            omni.generate({"value": len})
        with pytest.raises(StageError, match="cannot be sent"):
            omni.generate({"value": None})


def test_what_cannot_be_pickled_or_would_leave_for_an_attached_stage_is_refused():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"stages\.f\.call: lambda cannot be pickled.*lock"):
        load_config({"stages": {"f": lambda: lock}})
    attached = {"type": "function", "address": "tcp://127.0.0.1:9"}
    for given in ({"call": len}, {"inputs": {"x": Edge("request.x", transform=len)}}):
        with pytest.raises(ConfigError, match="runs only the code on its own machine"):
            load_config({"stages": {"f": attached | given}})
