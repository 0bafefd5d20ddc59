"""A replica of two ranks: calls to them, and their faults."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from omnistage import ConfigError, InvalidRequest, Progress, StageError, SyncOrchestrator
from omnistage.orchestrator.config.schema import load_config
from tests.support import PAINTER, SMOL, eventually, gone, one, together
from tests.support.ranks import WITNESS, Painter


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    return Painter("sd", tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="module")
def omni(painter):
    prompt = {"from": "request.prompt", "transform": WITNESS.replace("Witness", "differ")}
    inputs = {"prompt": prompt, "negative_prompt": "request.negative_prompt"}
    with painter.serve({"data": 2}, inputs=inputs) as omni:
        yield omni


def rank_pids(omni):
    return [rank.pid for rank in omni.health()["p"][0].ranks]


def test_rows_are_split_and_each_rank_is_listed(painter, omni):
    results = painter.check(omni)
    assert max(result.stats["p"].largest_batch for result in results) >= 3
    (replica,) = omni.health()["p"]
    assert replica.pid == replica.ranks[0].pid != replica.ranks[1].pid
    assert [rank.weight_bytes for rank in replica.ranks] == [painter.weight_bytes] * 2


def test_ranks_on_one_machine_listen_on_loopback_alone(omni):
    sockets = [each for pid in rank_pids(omni) for each in psutil.Process(pid).net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


def test_a_call_runs_on_all_ranks_or_one_and_is_answered_by_one_or_all(omni):
    first, second = rank_pids(omni)
    assert omni.rpc("p", "who", rank=7) == [[0, 2, first, 1, 7]]
    assert omni.collective_rpc("p", "who", [0], rank=1) == [[1, 2, second, 2, 0]]
    assert omni.collective_rpc("p", "who", [0], answer_from=1) == [[1, 2, second, 3, 0]]
    everyone = omni.collective_rpc("p", "who", kwargs={"rank": 0})
    assert everyone == [[[0, 2, first, 3, 0], [1, 2, second, 4, 0]]]
    assert omni.collective_rpc("p", "total", [10]) == [[21, 21]]


def test_a_call_that_fails_on_one_rank_names_it_and_harms_nothing(painter, omni):
    with pytest.raises(StageError, match="rank 1: ZeroDivisionError: on purpose") as raised:
        omni.rpc("p", "fail_on", 1)
    assert "witness.py" in raised.value.traceback
    for call, cause in (
        ({"method": "who", "rank": 2}, "rank"),
        ({"method": "who", "rank": 0, "answer_from": 1}, "only rank 0 would run"),
        ({"method": "sleep", "rank": 0}, "reaches every rank"),
        ({"method": "whom"}, "did you mean 'who'"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            omni.collective_rpc("p", **call)
    painter.check(omni, 2)


def test_one_ranks_error_in_its_rows_fails_the_request_and_not_the_group(painter, omni):
    pids = rank_pids(omni)
    omni.collective_rpc("p", "set_trap", ["unet", "conv_out", "error"], rank=1)
    (failure,) = together(omni, [painter.family.request(0)])
    omni.rpc("p", "clear_trap")
    assert isinstance(failure, StageError) and "rank 1: ZeroDivisionError" in str(failure)

    omni.collective_rpc("p", "set_trap", ["unet", "conv_out", "memory", 2], rank=1)
    painter.check(omni)  # in smaller batches
    omni.rpc("p", "clear_trap")
    assert rank_pids(omni) == pids


def test_an_abort_and_a_refusal_leave_nothing_on_any_rank(painter, omni):
    with omni.stream("sea", params={"p": {"num_inference_steps": 500}}) as events:
        next(event for event in events if isinstance(event, Progress))
    with pytest.raises(InvalidRequest, match="divisible by 8"):
        omni.generate("sea", params={"p": {"height": 13, "width": 13}})
    with pytest.raises(StageError, match="transform raised KeyError"):
        omni.generate("raise")
    assert omni.collective_rpc("p", "jobs") == [[0, 0]]
    painter.check(omni, 1)


def test_sleep_sums_the_ranks_bytes_and_each_rank_writes_a_trace(painter, omni, tmp_path):
    (ack,) = omni.sleep("p", 2)
    resident = [psutil.Process(pid).memory_info().rss for pid in rank_pids(omni)]
    assert ack.resident_bytes == pytest.approx(sum(resident), rel=0.1)
    omni.wake_up("p")
    omni.start_profile("p", tmp_path)
    painter.check(omni, 1)
    assert [path.name.split("-")[2] for path in omni.stop_profile("p")] == ["rank0", "rank1"]


def test_a_killed_rank_is_named_and_ends_its_group_and_the_request_is_run_again(painter, omni):
    pids, failures = rank_pids(omni), []
    omni.on_failure(failures.append)
    request = painter.family.request(0, num_inference_steps=30)
    with omni.stream(request.inputs, seed=request.seed, params=request.params) as events:
        next(event for event in events if isinstance(event, Progress))
        os.kill(pids[1], signal.SIGKILL)
        eventually(lambda: gone(pids[0]), 5)
        *_, result = events
    painter.check_one(request, result)
    assert "stage 'p' (replica 0, rank 1) was killed by SIGKILL" in str(failures[0].error)
    assert len(failures) == 1 and not set(pids) & set(rank_pids(omni))


@pytest.mark.system
def test_a_rank_that_raises_alone_or_stops_cannot_hang_the_others(tmp_path):
    painter, failures = Painter("flux", tmp_path), []
    with painter.serve({"tensor": 2}, heartbeat_timeout=2) as omni:
        omni.on_failure(failures.append)
        trap = ["transformer", "transformer_blocks.1.ff", "error"]
        omni.collective_rpc("p", "set_trap", trap, {"once": tmp_path / "sprung"}, rank=1)
        painter.check(omni, 2)
        assert "rank 1) died: Diverged" in str(failures[0].error)
        assert "it alone raised ZeroDivisionError" in failures[0].error.traceback
        assert "witness.py" in failures[0].error.traceback

        os.kill(rank_pids(omni)[1], signal.SIGSTOP)
        painter.check(omni, 2)
        assert "rank 1) was ended: it was silent" in str(failures[1].error)


@pytest.mark.system
def test_ranks_exit_when_the_orchestrator_is_killed(painter):
    script = (
        "import json, sys, time, omnistage\n"
        "with omnistage.SyncOrchestrator(json.loads(sys.argv[1])) as omni:\n"
        "    print(*(rank.pid for rank in omni.health()['p'][0].ranks), flush=True)\n"
        "    time.sleep(600)"
    )
    config = json.dumps({"stages": {"p": painter.stage({"data": 2})}})
    with subprocess.Popen([sys.executable, "-c", script, config], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert len(pids) == 2
    eventually(lambda: all(map(gone, pids)), 5)


@pytest.mark.system
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="there are enough")
def test_more_ranks_than_gpus_are_refused_at_start(painter):
    with pytest.raises(ConfigError, match="makes 2 ranks, each with a cuda device of its own"):
        painter.serve({"data": 2}, device="cuda").start()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"parallel": {"ulyses": 2}}, "parallel.ulyses: unknown key .* did you mean 'ulysses'"),
        ({"parallel": {"data": 0}}, "parallel.data: expected `int` >= 1"),
        ({"parallel": {"data": 32, "ring": 32}}, "1024 ranks, over the limit of 256"),
        ({"parallel": {"data": 2}, "devices": [0, 1, 2]}, "makes 2 ranks, and each needs one"),
        ({"parallel": {"data": 2}, "per_replica": [{"devices": [1, 1]}]}, "each needs one"),
        ({"parallel": {"data": 2}, "device": "cuda:1"}, "device: names one for 2 ranks"),
        ({"parallel": {"data": 2}, "inline": True}, "parallel: needs processes of its own"),
        ({"parallel": {"data": 2}, "cache": "tea"}, "cache: cannot go with `parallel.data`"),
        ({"parallel": {"data": 4, "hsdp": {"shard": 2}}}, "must be the 4 ranks"),
        ({"parallel": {"data": 2, "vae": 4}}, "parallel.vae: the other modes make only 2"),
        ({"parallel": {"hsdp": 2, "tensor": 2}}, "parallel.hsdp: cannot go with `tensor`"),
        ({"parallel": {"tensor": 2}, "lora_path": "a/b"}, "lora_path: adapters cannot go with"),
        ({"type": "text", "model": SMOL, "parallel": {"data": 2}}, "unknown key 'data'"),
        ({"type": "text", "model": SMOL, "parallel": {"tensor": 2, "expert": 4}}, "must be equal"),
        ({"type": "task", "model": SMOL, "parallel": {"data": 2}}, "belongs in a stage of type"),
    ],
)
def test_degrees_that_cannot_work_are_refused_before_anything_loads(options, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"stages": {"p": {"type": "diffusion", "model": str(PAINTER)} | options}})


def test_a_stage_of_one_process_is_one_rank():
    with SyncOrchestrator(one("echo")) as omni:
        assert omni.collective_rpc("f", "jobs") == [[0]]
        assert omni.collective_rpc("f", "jobs", rank=0) == [0]
