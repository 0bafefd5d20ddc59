"""What the Ray launcher reserves. No cluster is started here; remote/on_ray.py has those tests."""

import pytest

from omnistage.stages.types.text import TextOptions
from omnistage.transport.messages import Load

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("device", "gpus"), [(None, None), ("cuda", 1), ("cpu", None)])
async def test_on_ray_with_no_gpu_yet_a_model_waits_for_one_or_says_that_it_will_not(
    caplog, device, gpus
):
    on_ray = pytest.importorskip("omnistage.stages.launch.ray")
    options = TextOptions(model="ours/model", device=device)
    [rank] = on_ray.RayLauncher.for_replica(Load("f", 0, options, threads=1))
    assert rank._group.bundle.get("GPU") == gpus
    assert ("runs on the CPU" in caplog.text) == (device is None)
