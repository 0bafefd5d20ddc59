"""The digest that tells whether an RPC changed a stage's object."""

import pytest
import torch

from omnistage.workers.runtime.calls.state_digest import state_digest


class Holder:
    def __init__(self, layer):
        self.net, self.table = torch.nn.Linear(4, 4), torch.zeros(5000).numpy()
        self.nested, self.generator = {"a": [{1}, self]}, torch.Generator()
        self.handle = layer.register_forward_hook(print)


@pytest.mark.parametrize(
    "change",
    [
        lambda held: held.net.weight.data.mul_(2),
        lambda held: held.net.eval(),
        lambda held: held.handle.remove(),
        lambda held: held.table.put(4321, 1),
        lambda held: held.nested["a"][0].add(2),
        lambda held: held.generator.manual_seed(5),
    ],
)
def test_a_digest_changes_only_with_the_state(change):
    layer = torch.nn.ReLU()
    held = Holder(layer)
    before = state_digest(held)
    held.net(torch.ones(4))
    assert state_digest(held) == before
    change(held)
    assert state_digest(held) != before
