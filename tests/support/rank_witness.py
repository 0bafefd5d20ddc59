"""A worker extension that reports what each rank does, and can make one of them fail."""

import os
from collections import Counter

import torch
from torch import nn

from omnistage import WorkerExtension, rpc_method


def count_work(pipe):
    """Count the elements that each component's linear layers and convolutions output."""
    counts = Counter()
    for name, component in pipe.components.items():
        for layer in component.modules() if isinstance(component, nn.Module) else ():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                layer.register_forward_hook(
                    lambda _, __, output, name=name: counts.update({name: output.numel()})
                )
    return counts


def differ(prompt):
    """A transform that would give each rank another prompt."""
    if prompt == "raise":
        raise KeyError("on purpose")
    return prompt if os.environ["LOCAL_RANK"] == "0" else "desert noon"


class Witness(WorkerExtension):
    """Counts a rank's work and calls, and injects faults."""

    def setup(self):
        self.counts = count_work(self.model) if hasattr(self.model, "components") else Counter()
        self.calls = 0
        self.trap = None

    @rpc_method(drain=False)
    def work(self):
        """Return the counts since the last call."""
        counts = dict(self.counts)
        self.counts.clear()
        return counts

    @rpc_method(drain=False)
    def who(self, rank="a keyword of the user's"):
        self.calls += 1
        return [self.rank, self.rank_count, os.getpid(), self.calls, rank]

    @rpc_method(drain=False)
    def total(self, number):
        own = torch.tensor(number + self.rank)
        torch.distributed.all_reduce(own)
        return own.item()

    @rpc_method(drain=False)
    def fail_on(self, rank):
        if self.rank == rank:
            raise ZeroDivisionError("on purpose")

    @rpc_method
    def touch(self):
        """Changes nothing, but is declared to."""

    @rpc_method(drain=False)
    def set_trap(self, component, layer, how, rows=0, once=None):
        """Make a layer fail for inputs of over `rows` rows. `once` is a marker file."""

        def spring(_, given):
            if len(given[0]) > rows and not (once and once.exists()):
                if once:
                    once.touch()
                raise {"memory": MemoryError, "error": ZeroDivisionError}[how]("on purpose")

        model = getattr(self.model, component)
        self.trap = model.get_submodule(layer).register_forward_pre_hook(spring)

    @rpc_method(drain=False)
    def clear_trap(self):
        if self.trap:
            self.trap.remove()
