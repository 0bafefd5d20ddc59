"""Checks a request and works out every stage's parameters, so that a bad one never starts."""

import itertools
import random
import sys
from collections.abc import Collection, Container, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from ...stages.options.common import MAX_SEED, StageOptions, check_names
from ...stages.options.convert import plain
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Signature
from ...transport.values.copying import IMMUTABLE, snapshot
from ..results import Inputs, Params, Request
from .calls import not_run
from .references import REQUEST
from .schema import Config

T = TypeVar("T")
MAX_LABEL = 1024
MAX_PRIORITY = 100
_MAX_REMEMBERED = 256
numbers = itertools.count()  # orders requests, and the control calls between them


class TurnOptions(Struct, frozen=True):
    """What a session adds to an ordinary request."""

    # The replica that each language model should use. The request notes the one that it got.
    affinity: dict[str, int] = {}
    known: Mapping[str, Any] = {}  # The outputs of stages that need not run again.
    held: frozenset[str] = frozenset()  # These stages start only after the runner's `release`.


_NO_TURN = TurnOptions()


class CheckedRequest(Struct, kw_only=True):
    """A request with its defaults filled in. `params` has an entry for each needed stage."""

    id: str
    number: int
    config: Config
    inputs: dict[str, Any]
    params: dict[str, dict[str, Any]]
    outputs: list[str]
    seed: int
    priority: int = 0
    timeout: float | None = None
    tenant: str | None = None
    cache_salt: str | None = None
    given: Params = {}  # The request's own parameters, without the defaults.
    turn: TurnOptions = _NO_TURN


class RequestChecker:
    """Checks requests against the signatures that a pipeline's stages have reported.

    Where no stage checks values or takes a seed, a request without parameters is valid if one with
    the same input names was. Remembering those names saves up to a fifth of a no-op request."""

    def __init__(self, config: Config) -> None:
        self._valid_names: set[tuple[str, ...]] = set()
        names_decide = not config.graph.reads_into_inputs and all(
            type(options).check_values is StageOptions.check_values
            and not (options.seeded or "seed" in options.defaults)
            for options in config.stages.values()
        )
        self._checked_by_names = config.graph.stages if names_decide else None
        self._signatures: dict[str, Signature] = {}
        self._ids = itertools.count()
        self._random = random.Random()  # a user's random.seed() must not repeat the drawn seeds

    def set_signature(self, stage: str, signature: Signature) -> None:
        self._signatures[stage] = signature
        self._valid_names.clear()

    def check(
        self, request: Request, config: Config, running: Container[str], *, copies: bool
    ) -> CheckedRequest:
        """Return the request as the runner needs it, or raise InvalidRequest.

        `running` has the ids in use. With `copies`, the caller may go on to change its values."""
        id = self._checked_id(request.request_id, running)
        timeout, tenant, salt = request.timeout, request.tenant, request.cache_salt
        if timeout is not None:
            timeout = checked_seconds("timeout", timeout)
        if tenant is not None or salt is not None:
            tenant, salt = checked_label("tenant", tenant), checked_label("cache_salt", salt)
        priority = 0 if request.priority is None else request.priority
        if type(priority) is not int or priority:
            priority = checked_integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
        inputs, params = named_inputs(request.inputs), request.params
        if copies and not IMMUTABLE.issuperset(map(type, inputs.values())):
            inputs = copied("inputs", inputs)
        if copies and params is not None:
            params = copied("params", params)
        seed = self._random.getrandbits(32) if request.seed is None else checked_seed(request.seed)
        if not config.graph.seed_inputs.isdisjoint(inputs):
            seeds = config.graph.seed_inputs
            inputs = {
                name: _drawn(each) if name in seeds else each for name, each in inputs.items()
            }
        outputs = config.outputs
        needed: Collection[str] = config.graph.stages
        if request.outputs is not None:
            outputs = wanted_outputs(config, request.outputs)
            needed = config.graph.needed_for(outputs)
        return CheckedRequest(
            id=id,
            number=next(numbers),
            config=config,
            inputs=inputs,
            params=self._stage_params(config, inputs, params, seed=seed, needed=needed),
            outputs=outputs,
            seed=seed,
            priority=priority,
            timeout=timeout,
            tenant=tenant,
            cache_salt=salt,
            given=params or {},
        )

    def _checked_id(self, id: str | None, running: Container[str]) -> str:
        if id is None:
            while id is None or id in running:
                id = f"request-{next(self._ids)}"
        elif not isinstance(id, str) or not id:
            raise InvalidRequest("request_id: expected a string that is not empty")
        elif id in running:
            raise InvalidRequest(f"request_id: {id!r} is running already")
        return id

    def _stage_params(
        self,
        config: Config,
        inputs: dict[str, Any],
        params: Params | None,
        *,
        seed: int,
        needed: Collection[str],
    ) -> dict[str, dict[str, Any]]:
        """Return the parameters of the stages that are needed. The others' are checked too."""
        no_params = params is None or (type(params) is dict and not params)
        by_names = no_params and needed is self._checked_by_names
        if by_names and (*inputs,) in self._valid_names:
            stages = config.graph.stages.items()
            return {name: snapshot(each.defaults) if each.defaults else {} for name, each in stages}
        params = {} if params is None else params
        check_shape(config, params)
        check_inputs(config, inputs)
        resolved = {}
        for name, options in config.stages.items():
            signature, given = self._signatures[name], params.get(name, {})
            known, later = config.graph.foreseen(name, inputs)
            own = {**snapshot(options.defaults), **given}  # the caller gets them in its Result
            if "seed" in own:
                own["seed"] = _drawn(own["seed"])
                if isinstance(given, dict) and "seed" in given:  # for the stage's calls to read
                    given["seed"] = own["seed"]
            if options.seeded and own.get("seed") is None:
                own["seed"] = seed
            try:
                for key in given:
                    # An optional input may never come, so it conflicts only once it has.
                    if key in known or (key in later and not options.edges[key].optional):
                        raise InvalidRequest(f"{key!r} is given as a parameter and as an input")
                arguments = own | known
                check_names(arguments, signature)
                options.check_values(arguments, signature)
                if name in needed and name not in config.graph.skippable:
                    _check_present(config, name, [*arguments, *later], signature)
            except InvalidRequest as error:
                raise InvalidRequest(f"stage {name!r}: {error}", stage=name) from None
            if name in needed:
                resolved[name] = own
        if by_names and len(self._valid_names) < _MAX_REMEMBERED:
            self._valid_names.add((*inputs,))
        return resolved


def _check_present(config: Config, stage: str, names: list[str], signature: Signature) -> None:
    """Refuse a request that lacks an argument. Name the input for it, if that has another name."""
    try:
        config.stages[stage].check_present(names, signature)
    except InvalidRequest as error:
        for name, (references, _) in (config.graph.wiring[stage] or {}).items():
            sources = [".".join(each.path) for each in references if each.origin == REQUEST]
            if sources and name not in (*names, *sources) and repr(name) in str(error):
                raise InvalidRequest(
                    f"{error}, which comes from the input {sources[0]!r}"
                ) from None
        raise


def check_inputs(config: Config, names: Collection[str]) -> None:
    """Refuse an input that no stage reads."""
    if (read := config.graph.request_inputs) is not None and not read.issuperset(names):
        stray = next(name for name in names if name not in read)
        raise InvalidRequest(unknown("input", stray, read))


def check_shape(config: Config, params: Params) -> None:
    if not isinstance(params, Mapping):
        raise InvalidRequest("params: expected a mapping from stage names to their parameters")
    for name, given in params.items():
        if name not in config.stages:
            raise InvalidRequest(f"params: {unknown('stage', name, config.stages)}")
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise InvalidRequest(f"params.{name}: expected a mapping of named parameters")


def named_inputs(request: Inputs) -> dict[str, Any]:
    if isinstance(request, str):
        return {"prompt": request}
    if isinstance(request, (dict, Mapping)):  # `dict` is the quicker test
        for name in request:
            if not isinstance(name, str):
                break
        else:
            return {**request}
    raise InvalidRequest(
        f"a request is a string or a mapping of named inputs, not {type(request).__name__}"
    )


def copied(name: str, value: T) -> T:
    """Return a copy of a request's inputs or parameters, which the caller may go on to change."""
    try:
        copy: T = snapshot(value)
    except Exception as error:  # such as a picture whose file is closed or cut short
        raise InvalidRequest(f"{name} cannot be read: {type(error).__name__}: {error}") from error
    return copy


def checked_integer(name: str, value: Any, least: int, most: int) -> int:
    if type(value := plain(value)) is not int or not least <= value <= most:
        raise InvalidRequest(f"{name}: expected an integer from {least} to {most}, got {value!r}")
    return value


def checked_label(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not 0 < len(value) <= MAX_LABEL or not value.isprintable():
        raise InvalidRequest(f"{name}: expected a string of 1 to {MAX_LABEL} printable characters")
    return str.__str__(value)  # the codec cannot send a subclass of str


def checked_seed(seed: Any) -> int:
    return checked_integer("seed", _drawn(seed), 0, MAX_SEED)


def _drawn(seed: Any) -> Any:
    """Return the integer for one use of a `torch.Generator`, and advance the generator.

    Any other value is returned as it is."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "Generator") or not isinstance(seed, torch.Generator):
        return seed
    initial = seed.initial_seed()
    unused = torch.Generator(seed.device).manual_seed(initial).get_state().equal(seed.get_state())
    drawn = int(torch.randint(2**32, (), generator=seed, device=seed.device))
    return initial if unused and initial <= MAX_SEED else drawn


def checked_seconds(name: str, value: Any) -> float:
    if not isinstance(value := plain(value), int | float) or not 0 <= value <= 1e8:
        raise InvalidRequest(f"{name}: expected a number of seconds, got {value!r}")
    return value


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else checked_seconds(name, value)


def wanted_outputs(config: Config, outputs: Any) -> list[str]:
    """Return the stages that `outputs` names, in the config's order."""
    if not isinstance(outputs, list | tuple | set | frozenset) or not outputs:
        raise InvalidRequest(f"outputs: expected a list of one or more stages, got {outputs!r}")
    for name in outputs:
        if not isinstance(name, str) or name not in config.stages:
            raise InvalidRequest(f"outputs: {unknown('stage', name, config.stages)}")
        if name in config.graph.only_called:
            raise InvalidRequest(f"outputs: {not_run(name)}")
    return [name for name in config.stages if name in outputs]
