"""Compares a stacked forward with the calls' own, the first time that one of its kind is due.

Both run on copies of the arguments, so a module that cannot be stacked harms no request."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from ...nested import CONTAINERS, children, leaves
from ...runtime.device.memory import is_out_of_memory
from ..copies import private_copies
from ..parking import ParkedCall
from ..tolerance import agrees

_APPENDING = (DynamicLayer, DynamicSlidingWindowLayer)  # These never write into their tensors.
_MOST_VERDICTS = 4096
_SHORT = 64  # Caches of up to this many tokens are of one kind, and then those of each power of 2.


class Forward(NamedTuple):
    """A module's forward, at which a call is parked."""

    call: Any
    module: nn.Module
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Hashable = None  # Whatever else must be equal for forwards to be stacked.
    cached: int = 0  # The tokens that the module has in the call's cache.

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    @property
    def first_tensor(self) -> Tensor:
        values = self.arguments
        first: Tensor = values[0] if isinstance(values[0], Tensor) else leaves(values, Tensor)[0]
        return first


Stacked = Callable[[list[Forward]], Sequence[Any]]


class Verdicts:
    """Remembers why each kind of stacked forward is wrong, or "" if it is right."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, str] = {}
        self._builds: dict[nn.Module, int] = {}
        self._indices: dict[nn.Module, int] = {}

    def with_length(self, forward: Forward) -> Forward:
        """Fill in `cached`."""
        module = forward.module
        if (cache := next((v for v in forward.arguments if isinstance(v, Cache)), None)) is None:
            return forward
        if module not in self._indices:
            stated = (getattr(part, "layer_idx", None) for part in module.modules())
            self._indices[module] = next((index for index in stated if index is not None), 0)
        try:
            length = int(cache.get_seq_length(self._indices[module]))
        except (AttributeError, ValueError):  # A recurrent layer's state has no length.
            length = int(cache.has_previous_state(self._indices[module]))
        return Forward(*forward[:-1], length)

    def fault(self, group: list[Forward], stacked: Stacked) -> str:
        """Return the verdict on stacking this group. `stacked` runs a group, if one is due."""
        if (kind := self._kind(group)) not in self._faults:
            if len(self._faults) >= _MOST_VERDICTS:
                self._faults.clear()
            check = ParkedCall(lambda: _check(group, stacked))
            check.members = group  # type: ignore[attr-defined]
            self._faults[kind] = check.resume()
        return self._faults[kind]

    def _kind(self, group: list[Forward]) -> tuple[Any, ...]:
        """Describe the module's build, and the ways in which the calls differ."""
        first = group[0]
        if first.module not in self._builds:
            self._builds[first.module] = hash(tuple(_settings(first.module)))
        columns = zip(*(forward.arguments for forward in group), strict=True)
        uneven = (
            any(each.shape != column[0].shape for each in column)
            if isinstance(column[0], Tensor)
            else type(column[0])
            for column in columns
        )
        lengths = {forward.cached for forward in group}
        size = max(lengths) and max(*lengths, _SHORT - 1).bit_length()
        has_beams = any(len(forward.first_tensor) > 1 for forward in group)
        differences = len(lengths) > 1, size, has_beams, *first.kwargs, *uneven
        return self._builds[first.module], first.settings, differences


def _settings(module: nn.Module) -> Iterator[object]:
    """Yield what can make one layer compute otherwise than the next, such as a sliding window."""
    for part in module.modules():
        yield type(part)
        for name, value in vars(part).items():
            if isinstance(value, int | str | None) and "layer_i" not in name:
                yield name, value


def _check(group: list[Forward], stacked: Stacked) -> str:
    """Compare the outputs, and what is left in the caches."""
    unchanged = {id(tensor) for each in group for tensor in tensors_in(each.arguments)}

    def outcome(run: Stacked) -> list[Any]:
        copies = [_copy(forward, scale=1 + at / 8) for at, forward in enumerate(group)]
        outputs = [leaves(output, Tensor)[:1] for output in run(copies)]
        cached = tensors_in([leaves(each.arguments, Cache) for each in copies])
        return [outputs, [tensor for tensor in cached if id(tensor) not in unchanged]]

    def alone() -> list[Any]:
        return outcome(lambda copies: [f.function(*f.args, **f.kwargs) for f in copies])

    try:
        if agrees(outcome(stacked), alone(), alone):
            return ""
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a stacked forward raised {error!r}"
    return "a stacked forward differs from stock"


def _copy(forward: Forward, scale: float) -> Forward:
    """Copy what the forward may change. Scaling the input keeps equal rows from hiding a mix-up."""
    given = forward.args, forward.kwargs
    appending = [each for each in _reachable(given) if type(each) in _APPENDING]
    swaps = {id(tensor): tensor for tensor in (*leaves(given, Tensor), *tensors_in(appending))}
    first = forward.first_tensor
    swaps[id(first)] = first * scale if first.is_floating_point() else first
    args, kwargs = private_copies(given, swaps=swaps)[0]
    return forward._replace(args=args, kwargs=kwargs)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a cache of any class."""
    return [each for each in _reachable(value) if isinstance(each, Tensor) and each.ndim]


def _reachable(root: Any) -> list[Any]:
    found, waiting = {id(root): root}, [root]
    while waiting:
        value = waiting.pop()
        with suppress(TypeError):
            for _, child in children(value if isinstance(value, CONTAINERS) else vars(value)):
                if id(child) not in found and not callable(child):
                    found[id(child)] = child
                    waiting.append(child)
    return list(found.values())
