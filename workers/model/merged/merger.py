"""Runs stock calls side by side, and merges their forwards of the same module into one.

Each call makes its own embeddings, positions and masks with the model's own code. Calls that decode
one token are stacked at whole layers. A module that cannot be stacked is replaced by its children,
down to the linear layers, which any calls can share because they treat each token alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

from ...nested import leaves
from ...runtime.device.memory import is_out_of_memory
from ..packed.attention import without_cudnn_attention
from ..parking import ParkedCall, park
from .module_state import ModuleState
from .stack import Stack, States

_LINEAR = (nn.Linear, Conv1D)


class MergedCall(ParkedCall):
    """A call that a `Merger` advances."""

    # Calls with equal keys are stacked, so give those of similar length the same one. A call whose
    # next forward is not one new token on a filled cache must have None.
    stack_key: Hashable = None
    module_state: list[Any] = []
    members: Sequence["MergedCall"] = ()  # For a stacked forward, the calls that it serves.
    module: nn.Module | None = None  # And its module.
    shares_linear = True


class _Forward(NamedTuple):
    """A module's forward, at which a call is parked."""

    call: MergedCall
    module: nn.Module
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Merger:
    """Advances calls of one model. `stackable` starts as the layers, and `demote` narrows it."""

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
        sizes = Counter(call.stack_key for call in calls)
        for call in calls:
            call.stack_key = call.stack_key if sizes[call.stack_key] > 1 else None
        one_stack = len(sizes) == 1 and calls[0].stack_key is not None
        modules = [*self.stackable, *self._linear] if len(calls) > 1 else []
        step = _Step(self, self._states, one_stack)
        try:
            with _intercepted(modules), without_cudnn_attention():
                step.run(calls)
        except BaseException:
            for call in (*step.stacked_calls, *calls):
                call.cancel()
            raise
        self._states = step.states or self._states
        return [step.results[call] for call in calls]


class _Step:
    """One `Merger.advance`. With `one_stack`, a stacked forward has no others to wait for."""

    def __init__(self, merger: Merger, earlier: States, one_stack: bool) -> None:
        self.results: dict[MergedCall, Any] = {}
        self.stacked_calls: list[MergedCall] = []
        self.states: States = {}
        self._merger, self._earlier, self._one_stack = merger, earlier, one_stack
        self._waiting: dict[nn.Module, list[_Forward]] = defaultdict(list)
        self._stacks: dict[Hashable, Stack] = {}

    def run(self, calls: Sequence[MergedCall]) -> None:
        for call in calls:
            self._resume(call, None)
        while self._waiting:
            # The calls that are furthest behind go first, so the others meet them.
            module = min(self._waiting, key=self._merger.order.__getitem__)
            linear, groups = isinstance(module, _LINEAR), defaultdict(list)
            for forward in self._waiting.pop(module):
                groups[linear or _signature(forward)].append(forward)
            for group in groups.values():
                (self._run_linear if linear else self._run_stacked)(group)

    def _resume(self, call: MergedCall, value: Any) -> None:
        state = self._merger.module_state
        swaps = state.owners and not call.members
        if swaps:
            state.restore(call.module_state)
        given = call.resume(value)
        if swaps:
            call.module_state = state.save()
        if type(given) is _Forward:
            self._waiting[given.module].append(given)
        elif call.members:
            for member, output in zip(call.members, given, strict=True):
                self._resume(member, output)
        else:
            self.results[call] = given

    def _run_linear(self, group: list[_Forward]) -> None:
        inputs = [forward.args[0].reshape(-1, forward.args[0].shape[-1]) for forward in group]
        output = group[0].function(torch.cat(inputs) if len(inputs) > 1 else inputs[0])
        for forward, own in zip(group, output.split([*map(len, inputs)]), strict=True):
            self._resume(forward.call, own.view(*forward.args[0].shape[:-1], output.shape[-1]))

    def _run_stacked(self, group: list[_Forward]) -> None:
        """Start a call for the stacked forward, so that its linear layers are shared in turn."""
        call = MergedCall(partial(self._stacked_outputs, group))
        call.members, call.shares_linear = [each.call for each in group], not self._one_stack
        call.module = group[0].module
        self.stacked_calls.append(call)
        self._resume(call, None)

    def _stacked_outputs(self, group: list[_Forward]) -> Sequence[Any]:
        _, module, function, args, kwargs = group[0]
        if len(group) == 1:
            return [function(*args, **kwargs)]
        rows = [len(_first_tensor(forward)) for forward in group]
        if (key := (*rows, *(forward.call for forward in group))) not in self._stacks:
            self._stacks[key] = Stack(rows, self._earlier, self.states, self._merger.extra_padding)
        stack = self._stacks[key]
        try:
            args = stack.join([forward.args for forward in group])
            kwargs = {name: stack.join([each.kwargs[name] for each in group]) for name in kwargs}
            outputs = stack.split(function(*args, **kwargs))
        except Exception as error:
            if not is_out_of_memory(error):
                self._merger.demote(module, f"a stacked forward raised {error!r}")
            raise
        self._merger.stacked.add(module)
        return outputs


@contextmanager
def _intercepted(modules: list[nn.Module]) -> Iterator[None]:
    """Park each `MergedCall` at these modules' forwards. The model is stock again afterwards."""
    own_forwards = [vars(module).get("forward") for module in modules]
    for module in modules:
        parker = _park_at_linear if isinstance(module, _LINEAR) else _park_at_module
        vars(module)["forward"] = partial(parker, module, module.forward)
    try:
        yield
    finally:
        for module, forward in zip(modules, own_forwards, strict=True):
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def _park_at_module(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (call := MergedCall.current()) is not None and call.stack_key is not None:
        return park(_Forward(call, module, forward, args, kwargs))
    return forward(*args, **kwargs)


def _park_at_linear(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = MergedCall.current()
    stock = type(module).forward in (nn.Linear.forward, Conv1D.forward)  # A router returns more.
    if call is not None and call.shares_linear and stock and [*map(type, args)] == [Tensor]:
        return park(_Forward(call, module, forward, args, kwargs))
    return forward(*args, **kwargs)


def _signature(forward: _Forward) -> Hashable:
    """Return what must be equal for forwards to be stacked."""
    values = (*forward.args, *forward.kwargs.values())
    shape = _first_tensor(forward).shape[1:]
    return forward.call.stack_key, shape, *forward.kwargs, *map(type, values)


def _first_tensor(forward: _Forward) -> Tensor:
    values = (*forward.args, *forward.kwargs.values())
    first: Tensor = values[0] if isinstance(values[0], Tensor) else leaves(values, Tensor)[0]
    return first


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


def _sdpa_mask(batch_size: int, q_length: int, kv_length: int, **kwargs: Any) -> Any:
    """transformers leaves out a mask that hides nothing, but a stacked call needs one to pad."""
    mask = sdpa_mask(batch_size, q_length, kv_length, **kwargs)
    call = MergedCall.current()
    if mask is None and q_length == 1 and call is not None and call.stack_key is not None:
        shape = batch_size, 1, 1, kv_length
        return torch.ones(shape, dtype=torch.bool, device=kwargs.get("device"))
    return mask


AttentionMaskInterface.register("sdpa", _sdpa_mask)
