"""A replay computes what its step would, from whatever the inputs hold by then."""

import pytest
import torch
from torch.nn import functional

from omnistage.workers.model.native import replay
from omnistage.workers.model.native.weights import PackedWeight

pytestmark = pytest.mark.usefixtures("native_kernels")


def in_place(x):
    y = x * 2
    y[..., :3] += x[..., 3:6].tanh()
    return y.transpose_(1, 2).softmax(-1) + torch.zeros(4).add_(1)


STEPS = {
    "norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "rotation": lambda x: torch.cat((-x[..., 16:], x[..., :16]), -1) * x.cos(),
    "large values": lambda x: functional.silu(x * 60),
    "strides": lambda x: (x.view(1, 4, 2, 16).transpose(1, 3) + x[0, 0, :4]).reshape(-1)[::2] * 3,
    "other forms": lambda x: torch.add(x.pow(3), x.mean(1, keepdim=True), alpha=2).double() * 2,
    "several outputs": lambda x: functional.layer_norm(x, [32]).topk(3).values + 1,
    "indexing": lambda x: x[0][x[0, :, :4].argmax(-1)] * 2,
    "in place": in_place,
}


@pytest.mark.parametrize("name", STEPS)
@torch.inference_mode()
def test_a_replay_equals_its_step(name):
    x = torch.randn(1, 4, 32, generator=(generator := torch.Generator().manual_seed(0)))
    run = replay.capture(lambda: STEPS[name](x), 4)
    for _ in range(2):
        x.normal_(generator=generator)
        torch.testing.assert_close(run(4), STEPS[name](x))


@torch.inference_mode()
def test_spare_rows_are_skipped():
    x, packed = torch.randn(1, 4, 32), PackedWeight.of(torch.randn(8, 32), 32)
    got = replay.capture(lambda: packed.linear(x + 1, None), 4)(3)
    assert got[0, :3].equal(packed.linear(x + 1, None)[0, :3]) and not got[0, 3].any()


@pytest.mark.parametrize("step", [lambda x: x * x[0].item(), lambda x: x[x > 0], torch.where])
@torch.inference_mode()
def test_a_step_whose_course_depends_on_its_values_is_refused(step):
    x = torch.randn(4)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        replay.capture(lambda: step(x), 4)
