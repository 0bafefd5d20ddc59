"""Works out every stage's parameters for a request, and refuses a bad one before it starts."""

import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ...stages.options.common import MAX_SEED, StageOptions, check_names
from ...stages.options.convert import plain
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.copying import snapshot
from ..results import Inputs, Params
from .schema import Config

T = TypeVar("T")
MAX_LABEL = 1024
_MOST_PRECEDENTS = 256


def named_inputs(request: Inputs) -> dict[str, Any]:
    if isinstance(request, str):
        return {"prompt": request}
    if isinstance(request, (dict, Mapping)):
        for name in request:
            if not isinstance(name, str):
                break
        else:
            return {**request}
    raise InvalidRequest(
        f"a request is a string or a mapping of named inputs, not {type(request).__name__}"
    )


def as_submitted(name: str, value: T) -> T:
    """Return a copy of a request's inputs or parameters, which the caller may go on to change."""
    try:
        copied: T = snapshot(value)
    except Exception as error:  # such as a picture whose file is closed or cut short
        raise InvalidRequest(f"{name} cannot be read: {type(error).__name__}: {error}") from error
    return copied


def checked_integer(name: str, value: Any, least: int, most: int) -> int:
    if type(value := plain(value)) is not int or not least <= value <= most:
        raise InvalidRequest(f"{name}: expected an integer from {least} to {most}, got {value!r}")
    return value


def checked_label(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value) <= MAX_LABEL or not value.isprintable():
        raise InvalidRequest(f"{name}: expected a string of 1 to {MAX_LABEL} printable characters")
    return str.__str__(value)  # a subclass would not cross to a stage


def checked_seed(seed: Any) -> int:
    return checked_integer("seed", _drawn(seed), 0, MAX_SEED)


def _drawn(seed: Any) -> Any:
    """The integer for one use of a `torch.Generator`, which it advances. Anything else stays."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "Generator") or not isinstance(seed, torch.Generator):
        return seed
    initial = seed.initial_seed()
    unused = torch.Generator(seed.device).manual_seed(initial).get_state().equal(seed.get_state())
    drawn = int(torch.randint(2**32, (), generator=seed, device=seed.device))
    return initial if unused and initial <= MAX_SEED else drawn


def with_integer_seeds(config: Config, inputs: dict[str, Any]) -> dict[str, Any]:
    """For the input `seed`, and any other that a stage reads as its `seed`."""
    if (seeds := config.graph.seed_inputs).isdisjoint(inputs):
        return inputs
    return {name: _drawn(value) if name in seeds else value for name, value in inputs.items()}


def checked_seconds(name: str, value: Any) -> float:
    if not isinstance(value := plain(value), int | float) or not 0 <= value <= 1e8:
        raise InvalidRequest(f"{name}: expected a number of seconds, got {value!r}")
    return value


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else checked_seconds(name, value)


def wanted_outputs(config: Config, outputs: Any) -> list[str]:
    if not isinstance(outputs, list | tuple | set | frozenset) or not outputs:
        raise InvalidRequest(f"outputs: expected a list of one or more stages, got {outputs!r}")
    for name in outputs:
        if not isinstance(name, str) or name not in config.stages:
            raise InvalidRequest(f"outputs: {unknown('stage', name, config.stages)}")
    return [name for name in config.stages if name in outputs]


def stage_params(
    config: Config,
    signatures: Mapping[str, Signature],
    inputs: dict[str, Any],
    params: Params | None,
    seed: int,
    needed: Collection[str],
) -> dict[str, dict[str, Any]]:
    """Of the stages that are needed. The others' are checked too."""
    params = {} if params is None else params
    if not isinstance(params, Mapping):
        raise InvalidRequest("params: expected a mapping from stage names to their parameters")
    for name, given in params.items():
        if name not in config.stages:
            raise InvalidRequest(f"params: {unknown('stage', name, config.stages)}")
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise InvalidRequest(f"params.{name}: expected a mapping of named parameters")
    if (read := config.graph.request_inputs) is not None and not read.issuperset(inputs):
        stray = next(name for name in inputs if name not in read)
        raise InvalidRequest(unknown("input", stray, read))

    resolved = {}
    for name, options in config.stages.items():
        signature, given = signatures[name], params.get(name, {})
        known, later = config.graph.foreseen(name, inputs)
        own = {**snapshot(options.defaults), **given}  # the caller gets them in its Result
        if "seed" in own:
            own["seed"] = _drawn(own["seed"])
        if options.seeded and own.get("seed") is None:
            own["seed"] = seed
        try:
            for key in given:
                if key in known or key in later:
                    raise InvalidRequest(f"{key!r} is given as a parameter and as an input")
            arguments = own | known
            check_names(arguments, signature)
            options.check_values(arguments, signature)
            if name in needed and name not in config.graph.skippable:
                options.check_present([*arguments, *later], signature)
        except InvalidRequest as error:
            raise InvalidRequest(f"stage {name!r}: {error}", stage=name) from None
        if name in needed:
            resolved[name] = own
    return resolved


class Precedents:
    """Requests with no parameters, to stages that check nothing but names: one stands for all
    whose inputs have its names. Start anew when a signature changes."""

    def __init__(self, config: Config) -> None:
        self._applies = not config.graph.reads_parts and all(
            type(options).check_values is StageOptions.check_values
            and not (options.seeded or "seed" in options.defaults)
            for options in config.stages.values()
        )
        self._defaults = [(name, options.defaults) for name, options in config.stages.items()]
        self._accepted: set[tuple[str, ...]] = set()

    def add(self, inputs: dict[str, Any]) -> None:
        if self._applies and len(self._accepted) < _MOST_PRECEDENTS:
            self._accepted.add((*inputs,))

    def stage_params(self, inputs: dict[str, Any]) -> dict[str, dict[str, Any]] | None:
        """None if there is no precedent."""
        if (*inputs,) not in self._accepted:
            return None
        return {name: snapshot(defaults) if defaults else {} for name, defaults in self._defaults}
