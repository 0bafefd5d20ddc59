"""`launcher: ray` on a real cluster of two nodes. test_isolated.py runs these."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from omnistage import ConfigError, Result, StageDied, SyncOrchestrator
from tests.stages.launch.remote.support import require_isolation, step
from tests.support import eventually, gone, loads, pids, states, together
from tests.support.ranks import Painter

NODE = {"num_cpus": 2, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}


def on_ray(**stages):
    return SyncOrchestrator({"launcher": "ray", "stages": stages})


def test_without_a_cluster_none_is_started():
    require_isolation()
    with pytest.raises(ConfigError, match="no Ray cluster was found; run `ray start`"):
        on_ray(f=step("make")).start()


@pytest.fixture(scope="module")
def cluster():
    require_isolation()
    head = NODE | {"include_dashboard": False, "num_gpus": 1}  # Ray only counts the GPU.
    head["_system_config"] = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    cluster.add_node(**NODE, resources={"far": 1})
    os.environ["RAY_ADDRESS"] = cluster.address
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def raylet(node):
    return str(node.all_processes["raylet"][0].process.pid)


def groups():
    return [
        each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"
    ]


def test_stages_are_placed_by_their_resources_and_give_them_back(cluster):
    handler = signal.getsignal(signal.SIGTERM)
    with on_ray(
        far=step("whereabouts", inputs={}, resources={"cpus": 2, "custom": {"far": 1}}),
        shared=step("whereabouts", inputs={}, replicas=2, resources={"cpus": 0, "gpus": 0.5}),
        make=step("make", launcher="process"),
        double=step("double", inputs={"array": "make.value"}, resources={"memory": "100MB"}),
    ) as omni:
        result = omni.generate({"size": 2**20})
        assert len(groups()) == 4 and signal.getsignal(signal.SIGTERM) == handler
        everyone = [replica.pid for each in omni.health().values() for replica in each]
        sockets = psutil.Process(omni.health()["double"][0].pid).net_connections()
        ours = {each.laddr.port for each in psutil.Process().net_connections()}
        assert [each.raddr.port in ours for each in sockets] == [True]  # And none to Ray.
    assert np.array_equal(result["double"].value, 2 * np.arange(2**20))
    (far,) = cluster.worker_nodes
    assert list(result["far"].value.values()) == [raylet(far), "", "2", None]
    assert list(result["shared"].value.values()) == [raylet(cluster.head_node), "0", "1", None]
    assert all(map(gone, everyone))
    eventually(lambda: not groups())


def test_what_the_cluster_has_no_room_for_is_refused_and_not_left_waiting(cluster):
    with pytest.raises(StageDied, match=r"no room on Ray for 1 x \(64 CPU\).* had 4 CPU in all"):
        on_ray(f=step("make", resources={"cpus": 64}, connect_timeout=0.5)).start()
    eventually(lambda: not groups())


def test_a_rank_group_spans_both_nodes_and_restarts_as_one(cluster, tmp_path):
    painter, failures = Painter("flux", tmp_path), []
    stage = painter.stage({"tensor": 2}, device="cpu", threads=1, resources={"cpus": 2})
    with on_ray(p=stage) as omni:
        omni.on_failure(failures.append)
        ranks = [rank.pid for rank in omni.health()["p"][0].ranks]
        (group,) = groups()
        assert len(set(group["bundles_to_node_id"].values())) == 2
        named = painter.pipe.transformer.named_parameters()
        new = {name: weight.data.neg_() for name, weight in named if "_blocks.1." in name}
        omni.update_weights("p", new, component="transformer")
        painter.check(omni)
        os.kill(ranks[1], signal.SIGKILL)
        painter.check(omni)
        assert "(replica 0, rank 1) was killed by SIGKILL" in str(failures[0].error)
        assert all(map(gone, ranks)) and len(groups()) == 1


def test_stages_exit_when_the_orchestrator_is_killed(cluster):
    script = (
        "import json, sys, time, omnistage\n"
        "with omnistage.SyncOrchestrator(json.loads(sys.argv[1])) as omni:\n"
        "    print(omni.health()['f'][0].pid, flush=True)\n"
        "    time.sleep(600)"
    )
    config = json.dumps({"stages": {"f": step("make", launcher="ray")}})
    with subprocess.Popen([sys.executable, "-c", script, config], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    eventually(lambda: gone(pid), 15)
    eventually(lambda: not groups())


def test_every_request_finishes_when_a_node_is_killed_under_load(cluster, tmp_path):
    (doomed,) = cluster.worker_nodes
    failures, gate = [], tmp_path / "gate"
    with (
        ThreadPoolExecutor() as pool,
        on_ray(f=step("whereabouts", replicas=3, connect_timeout=120)) as omni,
    ):
        omni.on_failure(failures.append)
        results = together(omni, [{"pause": 0.02}] * 30)
        assert raylet(doomed) in {result["f"].value["RAY_RAYLET_PID"] for result in results}
        held = pool.submit(together, omni, [{"gate": str(gate)}] * 600)
        eventually(lambda: all(loads(omni)))
        cluster.remove_node(doomed, allow_graceful=False)
        eventually(lambda: failures, 120)
        gate.touch()
        assert [type(outcome) for outcome in held.result()] == [Result] * 600
        assert sum(failure.requests for failure in failures) > 0

        new = cluster.add_node(**NODE)  # Two CPUs were too few for three replicas.
        eventually(lambda: states(omni) == ["ready"] * 3, 120)
        results = together(omni, [{"pause": 0.02}] * 30)
        assert raylet(new) in {result["f"].value["RAY_RAYLET_PID"] for result in results}
        assert not any(map(gone, pids(omni)))
