"""What a rank that raised says of the others, over real gloo connections."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

from omnistage.workers.ranks import process_group


def join(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    process_group.world()


def raise_alone(grace):
    process_group.GRACE_S, process_group._PEER_LOST_DELAY_S = grace, 0
    with pytest.raises(process_group.Diverged) as raised, process_group.world().together():
        raise ZeroDivisionError("on purpose")
    return str(raised.value)


@pytest.mark.system
def test_a_silent_rank_is_told_from_a_dead_one(tmp_path):
    ranks = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    with ranks[0] as ours, ranks[1] as other:
        for joined in [each.submit(join, n, tmp_path / "group") for n, each in enumerate(ranks)]:
            joined.result()
        # torch rounds a timeout down to milliseconds, so these waits end before their time is up.
        silent = set(ours.map(raise_alone, [0.0108] * 20))
        other.submit(os._exit, 1).exception()
        dead = ours.submit(raise_alone, 60).result()
    assert silent == {"it alone raised ZeroDivisionError: on purpose"}
    assert dead.startswith("it lost the other ranks")
