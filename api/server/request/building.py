"""Maps the fields of an OpenAI route onto a request's inputs and its stages' parameters."""

import re
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any, Self

from ...orchestrator.config.references import REQUEST
from ...orchestrator.observe.observer import Observer
from ...orchestrator.results import Request
from ...stages.options.common import MAX_SEED
from ...stages.options.schemas import UNREAD
from ...transport.errors import unknown
from ...transport.messages import Ready
from ..errors import invalid
from .bodies import OpenAIBody
from .targets import Target, modes_of

_MEDIA = ("image", "images", "mask_image", "audio", "video")
# These parameters ask for outputs that OpenAI's responses cannot hold.
_NATIVE = re.compile(r"return_(latents|trajectory|kv).*|output_type|hidden_states|preview_every")
_MODE_FIELDS = {"text": "text", "audio": "audio", "image": "images"}
_ALIASES = {"num_outputs_per_prompt": "n", "max_completion_tokens": "max_tokens"}
# OpenAI's fields that cannot change an answer. They are accepted even if no stage takes them.
_LABELS = re.compile(r"metadata|safety_identifier|prediction|prompt_cache_(key|retention|options)")


class RequestBuilder:
    """Collects a request field by field, and refuses a field that no stage would apply.

    The request runs only the subgraph that `targets` need. With `entry`, the subgraph starts at
    that stage. The methods concern `stage`, which is the first target's; `at` selects another.
    """

    def __init__(
        self, observer: Observer, body: OpenAIBody, *targets: Target, entry: str | None = None
    ) -> None:
        self._observer, self._body, self.target = observer, body, targets[0]
        outputs = [r.origin for t in targets for r in (t.output, t.revised_prompt) if r]
        self.subgraph = observer.subgraph(outputs, entry)
        self._graph = self.subgraph.graph
        self.stage, self.stages = self.target.stage, [target.stage for target in targets]
        self._fields = {name: to for target in targets for name, to in target.fields.items()}
        self.inputs: dict[str, Any] = {}
        self.params = {stage: dict(own) for stage, own in body.params.items()}
        self._put_modes(targets)

    def _put_modes(self, targets: tuple[Target, ...]) -> None:
        """Tell a model that answers in several ways which one the route needs."""
        for stage in {target.output.origin for target in targets}:
            fields = {t.output.path[:1] for t in targets if t.output.origin == stage}
            modes = modes_of(self._observer.ready(stage))
            wanted = [mode for mode in modes if (_MODE_FIELDS.get(mode),) in fields]
            if wanted and not self.at(stage).is_fed("generation_mode"):
                self.params.setdefault(stage, {}).setdefault("generation_mode", wanted[-1])

    def at(self, stage: str) -> Self:
        """Return a view of the same request whose methods concern another stage."""
        view = copy(self)
        view.stage = stage
        return view

    def prepend(self, target: Target) -> None:
        """Give the first claim on fields to a stage that runs only to feed the targets."""
        self.stage, self.stages = target.stage, [target.stage, *self.stages]
        self._fields.update(target.fields)

    @property
    def ready(self) -> Ready:
        return self._observer.ready(self.stage)

    def is_mapped(self, name: str) -> bool:
        """Whether the config says where this field goes, by an edge or by the route's `fields`."""
        return name in self._fields or bool(self._input_for(name))

    def declares(self, name: str) -> bool:
        """Whether the stage is known to take this argument by name, and not just any keyword."""
        return self.is_mapped(name) or name in self.ready.signature.names

    def is_fed(self, name: str) -> bool:
        """Whether the stage gets this argument only from other stages."""
        return name in (self._graph.wiring[self.stage] or ()) and not self.is_mapped(name)

    def takes(self, name: str) -> bool:
        """Whether the request can set this argument."""
        return (self.declares(name) or self.ready.signature.takes_any) and not self.is_fed(name)

    def value(self, name: str) -> Any:
        """Return the value that the stage will get, as far as that is known before it runs."""
        inputs = self._graph.inputs(self.stage, {REQUEST: self.inputs})
        defaults = self.subgraph.stages[self.stage].defaults
        given = defaults | inputs | self.params.get(self.stage, {})
        return given.get(name, self.ready.schemas.get(name, {}).get("default"))

    def _input_for(self, name: str) -> str | None:
        """Return the request input that feeds this argument, or that has its name."""
        wire = (self._graph.wiring[self.stage] or {}).get(name)
        own = (r.path[0] for r in (wire.references if wire else ()) if r.origin == REQUEST)
        return next(own, name if name in self._graph.named_inputs else None)

    def put(self, name: str, value: Any, field: str | None = None) -> None:
        """Set an argument, unless `value` is None. `field` is the client's name for it."""
        if value is None:
            return
        stage, field, names = self.stage, field or name, self.ready.signature.names
        if destination := self._fields.get(field) or self._fields.get(name):
            stage, _, name = destination.partition(".")
        elif input := self._input_for(name):
            self.inputs[input] = value
            wiring = self._graph.wiring[stage]
            is_read = name in names and self.ready.schemas.get(name) != UNREAD
            if wiring is None or name in wiring or not is_read:
                return
        elif self.is_fed(name):
            raise invalid(field, f"stage {stage!r} gets its `{name}` from another stage")
        elif not self.takes(name):
            raise invalid(field, f"stage {stage!r}: {unknown('argument', name, names)}")
        values = self.inputs if stage == REQUEST else self.params.setdefault(stage, {})
        if values.setdefault(name, value) is not value and values[name] != value:
            raise invalid(field, f"`{name}` is given twice, with different values")

    def put_optional(self, name: str, value: Any, *no_ops: Any) -> None:
        """Set an argument. A value in `no_ops` is dropped if the stage has no such argument."""
        if value is not None and (value not in no_ops or self.takes(name)):
            self.put(name, value)

    def put_reporting(self, names: Collection[str]) -> None:
        """Turn on a language model's settings that suit a client, but would harm a later stage."""
        if not self._graph.after[self.stage]:
            for name in self.ready.signature.names.intersection(names):
                self.params.setdefault(self.stage, {}).setdefault(name, True)

    def put_prompt(self, text: Any) -> None:
        """Set the request input from which the graph reads its text."""
        if "prompt" in self._fields:
            self.put("prompt", text)
            return
        names = self._graph.named_inputs.difference(_MEDIA)
        for stage, wiring in self._graph.wiring.items():
            signature = self._observer.ready(stage).signature
            if wiring is None:
                own = signature.text_argument or ("prompt" if signature.takes_any else None)
                names |= {own} if own else signature.required.difference(_MEDIA)
        if "prompt" not in names and len(names) > 1:
            feeding = (self.at(stage)._input_for("prompt") for stage in self._graph.order)
            names = set(filter(None, feeding)) or names
        if "prompt" in names or len(names) == 1:
            self.inputs["prompt" if "prompt" in names else min(names)] = text
        elif names:
            problem = f"it could be any of the inputs {', '.join(sorted(names))}"
            raise invalid("prompt", f"{problem}; the route's `fields` in the config can say which")
        elif text:
            raise invalid("prompt", "this pipeline reads no text; leave it empty")

    def put_size(self, size: str | None) -> None:
        if size is None or size == "auto":
            return
        if not (sides := re.fullmatch(r"([0-9]{1,9})[x*\u00d7]([0-9]{1,9})", size.lower())):
            raise invalid("size", f"expected WIDTHxHEIGHT or auto, got {size!r}")
        self.put("width", int(sides[1]), "size")
        self.put("height", int(sides[2]), "size")

    def put_extras(self, extras: Mapping[str, Any]) -> None:
        """Give each field to the first of the targets' stages that takes it."""
        for field, value in extras.items():
            name = _ALIASES.get(field, field)
            if _NATIVE.fullmatch(name):
                raise invalid(field, "this route cannot answer with that; /v1/generate can")
            if name != "lora" or not self._put_adapters(value):
                takers = (view for view in map(self.at, self.stages) if view.takes(name))
                if taker := next(takers, None if _LABELS.fullmatch(name) else self):
                    taker.put(name, value, field)

    def _put_adapters(self, lora: Any) -> bool:
        """Give each adapter to the stages that have it. Return False if `lora` is a plain field."""
        stages = self.subgraph.stages
        registered = {
            s: self._observer.adapters(s) for s in stages if self._observer.ready(s).takes_lora
        }
        if not registered or self.is_mapped("lora"):
            return False
        for name, scale in _adapter_scales(lora).items():
            if not (owners := [stage for stage in registered if name in registered[stage]]):
                raise invalid("lora", unknown("adapter", name, set().union(*registered.values())))
            for stage in owners:
                scales = self.params.setdefault(stage, {}).setdefault("lora", {})
                if not isinstance(scales, dict):
                    raise invalid("lora", f"it is given in `params.{stage}` too")
                scales[name] = scale
        for stage in registered if lora in ({}, []) else ():  # That turns `lora_path` off.
            self.params.setdefault(stage, {}).setdefault("lora", {})
        return True

    def request(self, choice: int = 0) -> Request:
        """Build the request. Each of a call's choices has its own seed."""
        params, seed = self.params, self._body.seed
        if seed == -1:  # Many clients send this for any seed.
            seed = None
        elif seed is not None and -MAX_SEED - 1 <= seed <= MAX_SEED:  # OpenAI's seed has a sign.
            seed = (seed + choice) & MAX_SEED
        for view in map(self.at, self.stages) if seed is not None else ():
            options = self.subgraph.stages[view.stage]
            # A request's seed yields to a default, and does not reach an unseeded stage by itself.
            wanted = options.takes_route_seed and "seed" in view.ready.signature.names
            if (wanted or "seed" in options.defaults) and not view.is_fed("seed"):
                params = params | {view.stage: {"seed": seed} | params.get(view.stage, {})}
        return self._body.request(dict(self.inputs), seed=seed, params=params)


def _adapter_scales(lora: Any) -> dict[str, Any]:
    """Parse a name, {name: scale}, vLLM-Omni's {"name": …, "scale": …}, or a list of those."""
    match lora:
        case str():
            return {lora: 1.0}
        case list():
            return {name: scale for each in lora for name, scale in _adapter_scales(each).items()}
        case dict() if any("path" in key and isinstance(v, str) for key, v in lora.items()):
            raise invalid("lora", "a request cannot name a path; give a registered adapter's name")
        case {"name": str(name), **rest} if rest.keys() <= {"scale"}:
            return {name: rest.get("scale", 1.0)}
        case dict() if all(type(scale) in (int, float) for scale in lora.values()):
            return lora
    raise invalid("lora", 'expected a name, {"name": NAME, "scale": 0.8} or {NAME: 0.8}')
