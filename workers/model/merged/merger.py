"""Runs stock calls side by side, and merges their forwards of the same module into one.

Each call makes its own embeddings, positions and masks with the model's own code. Calls that decode
one token are stacked at whole layers. A module that cannot be stacked is replaced by its children,
down to the linear layers, which any calls can share because they treat each token alone."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...nested import leaves
from ...runtime.device.memory import is_out_of_memory
from ..packed.attention import without_cudnn_attention
from ..parking import ParkedCall, park
from ..wrapping import Function, replaced_forwards
from .module_state import ModuleState
from .stack import Stack, States
from .verdicts import Forward, Verdicts

_LINEAR = (nn.Linear, Conv1D)
UNSTACKED = object()  # Tells a parked call to run the forward by itself.


class MergedCall(ParkedCall):
    """A call that a `Merger` advances."""

    # Calls with equal keys are stacked, so give those of similar length the same one. Unless the
    # merger has `verdicts`, a call must have None until it decodes one token on a filled cache.
    stack_key: Hashable = None
    module_state: list[Any] = []
    members: Sequence["MergedCall"] = ()  # For a stacked forward, the calls that it serves.
    module: nn.Module | None = None  # And its module.
    shares_linear = True
    was_stacked = False  # In its last step, with another call.


class Merger:
    """Advances calls of one model. `stackable` starts as the layers, and `demote` narrows it."""

    verdicts: Verdicts | None = None  # With None, a trial must have checked the stacked modules.

    def __init__(self, model: nn.Module, layers: Iterable[nn.Module], state: ModuleState) -> None:
        self.module_state = state
        self.layers = list(layers)
        self.stackable = dict.fromkeys(self.layers)
        self.stacked: set[nn.Module] = set()  # The modules that have run stacked.
        self.demoted: dict[nn.Module, str] = {}  # Each with the reason.
        self.extra_padding = 0  # With this, a trial imitates a stack that has a long call in it.
        # Parents come before their children, and layers in their order.
        self.order = {module: at for at, module in enumerate(model.modules())}
        self._linear = [module for module in self.order if isinstance(module, _LINEAR)]
        self._states: States = {}
        self._owners: set[nn.Module] = set()

    def demote(self, module: nn.Module, reason: str) -> None:
        """Stack the children of `module`, and of all that are built like it, in their place."""
        for alike in [each for each in self.stackable if _kind(each) == _kind(module)]:
            del self.stackable[alike]
            self.demoted[alike] = reason
            self.stackable |= dict.fromkeys(_parts(alike))

    def forget(self) -> None:
        """Let go of the stacked states, after a call has left."""
        self._states = {}

    def advance(self, calls: Sequence[MergedCall]) -> list[Any]:
        """Resume each call until it parks itself or returns, and return what each gave.

        After an exception, none of the calls can go on."""
        if self._owners != self.module_state.owners:
            owners = self._owners = set(self.module_state.owners)
            while stateful := [m for m in self.stackable if not owners.isdisjoint(m.modules())]:
                self.demote(stateful[0], "it keeps a request's state on a module")
        sizes = Counter(call.stack_key for call in calls)
        for call in calls:
            call.stack_key = call.stack_key if sizes[call.stack_key] > 1 else None
            call.was_stacked = False
        one_stack = len(sizes) == 1 and calls[0].stack_key is not None
        modules = [*self.stackable, *self._linear] if len(calls) > 1 else []
        step = _Step(self, self._states, one_stack)
        try:
            with replaced_forwards(modules, _parking_forward), without_cudnn_attention():
                step.run(calls)
        except BaseException:
            for call in (*step.stacked_calls, *calls):
                call.cancel()
            raise
        finally:
            self.module_state.restore([])
        self._states = step.states or self._states
        return [step.results[call] for call in calls]


class _Step:
    """One `Merger.advance`. With `one_stack`, a stacked forward has no others to wait for."""

    def __init__(self, merger: Merger, earlier: States, one_stack: bool) -> None:
        self.results: dict[MergedCall, Any] = {}
        self.stacked_calls: list[MergedCall] = []
        self.states: States = {}
        self._merger, self._earlier, self._one_stack = merger, earlier, one_stack
        self._waiting: dict[nn.Module, list[Forward]] = defaultdict(list)
        self._stacks: dict[Hashable, Stack] = {}

    def run(self, calls: Sequence[MergedCall]) -> None:
        for call in calls:
            self._resume(call, None)
        while self._waiting:
            # The calls that are furthest behind go first, so the others meet them.
            module = min(self._waiting, key=self._merger.order.__getitem__)
            linear, groups = isinstance(module, _LINEAR), defaultdict(list)
            for forward in self._waiting.pop(module):
                if not linear and self._merger.verdicts:
                    forward = self._merger.verdicts.with_length(forward)
                groups[linear or self._signature(forward)].append(forward)
            for group in groups.values():
                (self._run_linear if linear else self._run_stacked)(group)

    def _resume(self, call: MergedCall, value: Any) -> None:
        if (state := self._merger.module_state).places:
            state.restore(call.module_state)
        given = call.resume(value)
        if state.places:
            call.module_state = state.save()
        if type(given) is Forward:
            self._waiting[given.module].append(given)
        elif call.members:
            for member, output in zip(call.members, given, strict=True):
                member.was_stacked = True
                self._resume(member, output)
        else:
            self.results[call] = given

    def _signature(self, forward: Forward) -> Hashable:
        """Return what must be equal for forwards to be stacked. Only a decode may be padded."""
        call, values = forward.call, forward.arguments
        shape: tuple[Any, ...] = forward.first_tensor.shape[1:]
        own_config = self._merger.module_state.has_own_config(call.module_state)
        if own_config or forward.kwargs.get("output_attentions"):
            return id(call)
        if self._merger.verdicts and not (forward.cached and shape[:1] == (1,)):
            shape = forward.cached, *(tensor.shape for tensor in leaves(values, Tensor))
        return call.stack_key, forward.settings, shape, *forward.kwargs, *map(type, values)

    def _run_linear(self, group: list[Forward]) -> None:
        inputs = [forward.args[0].reshape(-1, forward.args[0].shape[-1]) for forward in group]
        output = group[0].function(torch.cat(inputs) if len(inputs) > 1 else inputs[0])
        for forward, own in zip(group, output.split([*map(len, inputs)]), strict=True):
            self._resume(forward.call, own.view(*forward.args[0].shape[:-1], output.shape[-1]))

    def _run_stacked(self, group: list[Forward]) -> None:
        """Start a call for the stacked forward, so that its linear layers are shared in turn."""
        if len(group) == 1 or self._is_refused(group):
            for forward in group:
                self._resume(forward.call, UNSTACKED)
            return
        call = MergedCall(partial(self._stacked_outputs, group))
        call.members, call.module = [each.call for each in group], group[0].module
        call.module_state, call.shares_linear = group[0].call.module_state, not self._one_stack
        self.stacked_calls.append(call)
        self._resume(call, None)

    def _is_refused(self, group: list[Forward]) -> bool:
        """Ask for the verdict. If decodes cannot be stacked here, they may be in the children."""
        merger = self._merger
        if merger.verdicts is None:
            return False
        merger.module_state.restore(group[0].call.module_state)
        fault = merger.verdicts.fault(group, lambda copies: _stacked(copies, _stack_for(copies)))
        if fault and group[0].cached:
            merger.demote(group[0].module, fault)
        return bool(fault)

    def _stacked_outputs(self, group: list[Forward]) -> Sequence[Any]:
        rows = [len(forward.first_tensor) for forward in group]
        if (key := (*rows, *(forward.call for forward in group))) not in self._stacks:
            self._stacks[key] = Stack(rows, self._earlier, self.states, self._merger.extra_padding)
        try:
            outputs = _stacked(group, self._stacks[key])
        except Exception as error:
            if not is_out_of_memory(error):
                self._merger.demote(group[0].module, f"a stacked forward raised {error!r}")
            raise
        self._merger.stacked.add(group[0].module)
        return outputs


def _stack_for(group: list[Forward]) -> Stack:
    return Stack([len(forward.first_tensor) for forward in group], {}, {}, 0)


def _stacked(group: list[Forward], stack: Stack) -> Sequence[Any]:
    """Run one forward for the whole group, and return each call's output."""
    args = stack.join([forward.args for forward in group])
    kwargs = {name: stack.join([each.kwargs[name] for each in group]) for name in group[0].kwargs}
    return stack.split(group[0].function(*args, **kwargs))


def _parking_forward(module: nn.Module) -> Function:
    """Return a forward for the module, at which each `MergedCall` parks."""
    parker = _park_at_linear if isinstance(module, _LINEAR) else _park_at_module
    return partial(parker, module, module.forward)


def _park_at_module(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (call := MergedCall.current()) is not None and call.stack_key is not None:
        output = park(Forward(call, module, forward, args, kwargs))
        if output is not UNSTACKED:
            return output
    return forward(*args, **kwargs)


def _park_at_linear(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = MergedCall.current()
    stock = type(module).forward in (nn.Linear.forward, Conv1D.forward)  # A router returns more.
    if call is not None and call.shares_linear and stock and [*map(type, args)] == [Tensor]:
        return park(Forward(call, module, forward, args, kwargs))
    return forward(*args, **kwargs)


def _kind(module: nn.Module) -> Hashable:
    return type(module), *(name for name, _ in module.named_parameters())


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that are worth stacking: those with a matrix, apart from linear layers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif not isinstance(child, (*_LINEAR, nn.Embedding)) and has_matrix(child):
            yield child


def has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters())


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost module lists."""
    if isinstance(module, nn.ModuleList):
        yield from _parts(module)
    else:
        for child in module.children():
            yield from layers_of(child)
