"""`omnistage stage` and `address`, over loopback."""

import json
import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from safetensors.torch import save_file

from omnistage import (
    ConfigError,
    InvalidRequest,
    StageDied,
    StageError,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.transport.tcp import channel as tcp
from tests.families import gap
from tests.stages.launch.remote.support import KEY, STEPS, hosting, step
from tests.support import ROOT, eventually, function, gone, pids, states, together
from tests.support.rank_lora import save_adapter
from tests.support.ranks import Painter

NOTEBOOK = f"{STEPS}:Notebook"


def attach(address, **options):
    return SyncOrchestrator({"stages": {"f": {"type": "function", "address": address, **options}}})


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    stages = {"f": step("spell", worker_extension=NOTEBOOK), "other": step("x", call="./no.py:f")}
    with hosting(tmp_path_factory.mktemp("host"), stages) as host:
        yield host


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A stage that returns its arguments. Its key file has a BOM and a CRLF."""
    folder = tmp_path_factory.mktemp("keyed")
    (key := folder / "key").write_bytes(b"\xef\xbb\xbf" + KEY.encode() + b"\r\n")
    stages = {"f": function("keywords", defaults={"a": 1, "b": 1, "c": 1})}
    with hosting(folder, stages, "--key-file", key) as host:
        yield host


@contextmanager
def relay(address):
    """Stands in for the network: records what passes, and can cut every connection."""
    listener, seen, sockets = socket.create_server(("127.0.0.1", 0)), bytearray(), []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                seen.extend(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
                sockets.extend([near, far])
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    def cut():
        for each in list(sockets):  # a copy: the reconnection can come before this loop ends
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", seen, cut
        listener.shutdown(socket.SHUT_RDWR)
        cut()
        for each in sockets:  # not in `cut`: a pump could then read a new socket of that number
            each.close()


def test_one_orchestrator_after_another_uses_the_same_process(speller):
    with attach(speller.address) as omni, omni.stream({"word": "sea"}) as events:
        *rest, result = events
        assert [event.text for event in rest if isinstance(event, TextDelta)] == list("sea")
        assert pids(omni) == [result["f"].value]
        with pytest.raises(InvalidRequest, match="did you mean 'word'"):
            omni.generate({"wort": "sea"})
        with pytest.raises(StageError, match="not iterable") as raised:
            omni.generate({"word": 5})
        assert "steps.py" in raised.value.traceback
        with pytest.raises(ConfigError, match="another orchestrator or replica is attached"):
            attach(speller.address).start()
        with pytest.raises(InvalidRequest, match="each replica needs an `address`, and it has 1"):
            omni.scale("f", 2)
    with attach(speller.address) as omni:
        assert omni.generate({"word": "a"})["f"].value == result["f"].value


def test_a_changed_or_restarted_stage_gets_a_new_process(speller):
    with attach(speller.address) as omni:
        omni.rpc("f", "write", "mine")
        assert omni.rpc("f", "read") == ["mine"]
    with attach(speller.address) as omni:
        assert omni.rpc("f", "read") == [None]
        (before,) = pids(omni)
        omni.restart("f")
        assert omni.generate({"word": "a"})["f"].value != before and gone(before)


def test_a_stream_goes_on_after_a_break_or_a_death_with_nothing_lost_or_repeated(speller, tmp_path):
    word, failures = "abcdefghijklmnopqrst", []
    with relay(speller.address) as (address, _, cut), attach(address) as omni:
        omni.on_failure(failures.append)
        (before,) = pids(omni)
        for number, fault in enumerate([cut, lambda: os.kill(before, signal.SIGKILL)]):
            with omni.stream({"word": word, "gate": (gate := tmp_path / str(number))}) as events:
                first = next(events)
                fault()
                gate.touch()
                *rest, result = events
            assert "".join(e.text for e in [first, *rest] if isinstance(e, TextDelta)) == word
            assert (result["f"].value == before) == (fault is cut)
            assert omni.rpc("f", "jobs") == [0]
    assert f"lost its link to {address}" in str(failures[0].error)
    assert "was killed by SIGKILL" in str(failures[1].error)


def test_another_version_is_refused_in_the_handshake(speller, monkeypatch):
    ours = tcp.greeting().decode()
    monkeypatch.setattr(tcp, "greeting", lambda: b"omnistage 9.9")
    with pytest.raises(ConfigError, match=r"and this process 'omnistage 9\.9'") as raised:
        attach(speller.address).start()
    assert ours in str(raised.value)
    speller.wait_for("refused a peer that runs 'omnistage 9.9'")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("g", {}, "its address is that of the stage 'f'"),
        ("f", {"type": "text"}, "type: it is 'function' on its machine"),
        ("f", {"call": "./elsewhere.py:spell"}, "call: differs from the config on its machine"),
        ("f", {"max_batch_size": 3}, "max_batch_size: differs"),
        ("f", {"inputs": {"word": {"from": "request.w", "transform": "a:b"}}}, "word.transform"),
    ],
)
def test_an_option_that_the_stage_would_not_follow_is_refused(speller, name, options, cause):
    stage = {"type": "function", "address": speller.address} | options
    with pytest.raises(ConfigError, match=cause):
        SyncOrchestrator({"stages": {name: stage}}).start()


def test_with_a_key_nothing_crosses_in_the_clear_and_no_stranger_gets_in(
    keyed, tmp_path, monkeypatch
):
    secret = "the same sixteen words over and over"
    (wrong := tmp_path / "wrong").write_text(KEY[::-1])
    with relay(keyed.address) as (address, seen, _):
        with pytest.raises(ConfigError, match="it has another key"):
            attach(keyed.address).start()
        monkeypatch.setenv("OMNISTAGE_STAGE_KEY", KEY)
        with attach(address) as omni:
            with pytest.raises(ConfigError, match="it has another key"):
                attach(keyed.address, key_file=str(wrong)).start()
            assert omni.generate({"a": secret})["f"].value["a"] == secret
            assert omni.health()["f"][0].restarts == 0
    assert b"CURVE" in seen and b"sixteen" not in seen and b"omnistage" not in seen


def test_the_stages_own_defaults_apply_under_the_orchestrators(keyed, monkeypatch):
    monkeypatch.setenv("OMNISTAGE_STAGE_KEY", KEY)
    with attach(keyed.address, defaults={"b": 2}) as omni:
        result = omni.generate({"c": 3})
    assert result["f"].value == {"a": 1, "b": 2, "c": 3}
    assert result.params["f"] == {"a": 1, "b": 2}


def test_large_values_leave_shared_memory_for_the_socket_and_come_back(keyed, monkeypatch):
    monkeypatch.setenv("OMNISTAGE_STAGE_KEY", KEY)
    with relay(keyed.address) as (address, seen, _):
        stages = {
            "make": step("make", inline=True),
            "f": {"type": "function", "address": address, "inputs": {"array": "make.value"}},
            "again": step("double", inputs={"array": "f.value.array"}, inline=True),
        }
        with SyncOrchestrator({"stages": stages}) as omni:
            results = together(omni, [{"size": size} for size in (0, 2**20, 2**17)])
    for result, size in zip(results, (0, 2**20, 2**17), strict=True):
        assert np.array_equal(result["again"].value, 2 * np.arange(size))
    assert len(seen) > 2 * 8 * 2**20


def test_a_stage_that_stays_away_fails_requests_and_is_taken_back_when_it_returns(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("omnistage.orchestrator.replicas.supervisor.RECONNECT_S", 0.05)
    options = {"connect_timeout": 0.3, "max_restarts": 1, "restart_backoff": 0.01}
    with hosting(tmp_path, {"f": function("echo")}) as host:
        omni = attach(host.address, **options)
        omni.start()
        (worker,) = pids(omni)
    try:
        assert host.process.returncode == 128 + signal.SIGTERM and gone(worker)
        with pytest.raises(StageDied, match=f"did not answer at {host.address} within its connect"):
            omni.generate("anyone?")
        assert states(omni) == ["failed"]
        with hosting(tmp_path, {"f": function("echo")}, listen=host.address):
            eventually(lambda: states(omni) == ["ready"])
            assert omni.generate("back")["f"].value == "back"
    finally:
        omni.close()


def test_each_address_is_a_replica_and_one_covers_for_another_that_stops_answering(
    speller, tmp_path
):
    with (
        hosting(tmp_path, {"f": step("spell")}) as a,
        attach([a.address, speller.address], heartbeat_timeout=1, restart_backoff=0.01) as omni,
    ):
        first, second = pids(omni)
        a.process.send_signal(signal.SIGSTOP)
        try:
            results = together(omni, [{"word": "a"}] * 8)
            assert {result["f"].value for result in results} == {second}
            assert "silent for its heartbeat_timeout of 1 s" in omni.health()["f"][0].reason
        finally:
            a.process.send_signal(signal.SIGCONT)
        eventually(lambda: states(omni) == ["ready"] * 2)
        assert pids(omni) == [first, second]


def test_another_machines_clocks_do_not_matter(speller, monkeypatch, tmp_path):
    now, clock = time.time, time.perf_counter
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600)
    with attach(speller.address) as omni:
        assert omni.rpc("f", "jobs", timeout=30) == [0]
        omni.start_timeline()
        omni.generate({"word": "ab"})
        trace = json.loads(omni.stop_timeline(tmp_path / "trace.json").read_text())
    times = [event["ts"] for event in trace["traceEvents"] if "ts" in event]
    assert max(times) - min(times) < 60e6


@pytest.mark.parametrize(
    ("flags", "call", "cause"),
    [
        (["f", "--listen", "tcp://0.0.0.0:0"], "a:b", "is not loopback, so both ends need"),
        (["f", "--listen", "localhost:80"], "a:b", "--listen: 'localhost:80' is not tcp://"),
        (["f"], "a:b", "--listen: is needed"),
        (["g"], "a:b", "unknown stage 'g'"),
        (["f", "--replica", "1"], "a:b", "--replica: the stage has 1"),
        (["f", "--listen", "tcp://localhost:0"], "os:nothing", "failed to load"),
    ],
)
def test_the_command_refuses_what_it_cannot_run(flags, call, cause, tmp_path, cli):
    (config := tmp_path / "p.yaml").write_text(f"stages: {{f: {{type: function, call: '{call}'}}}}")
    printed = cli("stage", config, *flags, status=2)
    assert cause in printed and "Traceback" not in printed


def test_a_stage_on_loopback_lets_in_no_other_user(speller, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="it has another key"):
        attach(speller.address).start()


@pytest.mark.system
def test_attached_ranks_get_adapters_and_weights_with_no_shared_folder(tmp_path):
    painter = Painter("flux", tmp_path / "model")
    model, request = painter.pipe.transformer, painter.family.request(0)
    save_adapter(painter.pipe, adapter := tmp_path / "adapter.safetensors")
    stage = painter.stage({"data": 2}, max_payload="64KiB")  # so files cross in several pieces
    (own := tmp_path / "host").mkdir()
    with (
        hosting(own, {"p": stage}, prefix=["env", f"TMPDIR={own}"]) as host,
        relay(host.address) as (address, seen, cut),
        SyncOrchestrator({"stages": {"p": stage | {"address": address}}}) as omni,
    ):
        painter.check(omni)
        assert len(omni.health()["p"][0].ranks) == 2 == len(omni.collective_rpc("p", "who")[0])
        before = painter.family.stock(painter.pipe, request)
        for block in ("transformer_blocks.0.", "transformer_blocks.1."):
            new = {n: w.data.neg_() for n, w in model.named_parameters() if n.startswith(block)}
            save_file(new, file := tmp_path / "new.safetensors")
            omni.update_weights("p", file if "0" in block else new, component="transformer")
        omni.add_lora("p", "style", adapter)
        painter.pipe.load_lora_weights(adapter)
        assert gap(before, painter.family.stock(painter.pipe, request)) > 10
        painter.check(omni, 2, lora="style")
        assert len(list(own.glob("omnistage-spool-*/*/adapter.safetensors"))) == 2
        assert b"omnistage-spool" not in seen.replace(bytes(own / "omnistage-spool"), b"")

        cut()
        painter.check(omni, 2, lora="style")
        assert omni.health()["p"][0].restarts == 1


def test_an_attached_function_calls_a_stage_of_the_orchestrator(tmp_path):
    caller = {"type": "function", "call": f"{ROOT}/tests/support/call_steps.py:relays"}
    with hosting(tmp_path, {"f": caller | {"calls": ["tool"]}}) as host:
        attached = {"type": "function", "address": host.address, "calls": ["tool"]}
        with SyncOrchestrator({"stages": {"f": attached, "tool": function("count")}}) as omni:
            assert omni.generate({"arguments": {"n": 2}})["f"].value == [0, 1, "[0, 1]"]


def test_the_result_cache_notices_another_default_on_the_stages_own_machine(tmp_path):
    outcomes = []
    for mark in "!?!":
        with hosting(tmp_path, {"f": function("shout", defaults={"mark": mark})}) as host:
            stages = {"f": {"type": "function", "address": host.address, "reuse": True}}
            with SyncOrchestrator({"stages": stages, "result_cache": tmp_path / "cache"}) as omni:
                result = omni.generate({"text": "a"})
        outcomes.append((result["f"].value, result.stats["f"].reused))
    assert outcomes == [("A!", False), ("A?", False), ("A!", True)]
