"""From the fields of one of OpenAI's routes to a request: its inputs and its parameters."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...orchestrator.config.references import REQUEST
from ...orchestrator.observe.observer import Observer
from ...orchestrator.results import Request
from ...stages.types.function import FunctionOptions
from ...transport.errors import unknown
from ..errors import invalid
from .bodies import OpenAIBody
from .targets import Target

_MEDIA = ("image", "images", "mask_image", "audio", "video")
# What these ask for has no place in OpenAI's answers.
_NATIVE = re.compile(r"return_(latents|trajectory|kv).*|output_type|hidden_states|preview_every")
_ALIASES = {"num_outputs_per_prompt": "n", "max_completion_tokens": "max_tokens"}


class Order:
    """It runs only what the `targets` need, and refuses a field that none of that would apply."""

    def __init__(
        self, omni: Observer, body: OpenAIBody, targets: Sequence[Target], entry: str | None = None
    ) -> None:
        self._omni = omni
        self._body = body
        wanted = [r.origin for t in targets for r in (t.output, t.revised_prompt) if r]
        self.part = omni.part(wanted, entry)
        self._graph = self.part.config.graph
        self.stages = [target.stage for target in targets]
        self._fields = {name: place for t in targets for name, place in t.fields.items()}
        self.inputs: dict[str, Any] = {}
        self.params = {stage: dict(own) for stage, own in body.params.items()}

    def first(self, target: Target) -> None:
        """Its stage runs for the others' sake, and has the first claim on a field."""
        self.stages.insert(0, target.stage)
        self._fields = {**self._fields, **target.fields}

    def takes(self, stage: str, name: str) -> bool:
        known = self.names(stage, name) or self._omni.ready(stage).signature.takes_any
        return known and not self.is_fed(stage, name)

    def names(self, stage: str, name: str) -> bool:
        """Whether it is known to take that, and not just any keyword."""
        return self.reads(stage, name) or name in self._names(stage)

    def is_fed(self, stage: str, name: str) -> bool:
        """Whether only other stages give it that."""
        return name in (self._graph.wiring[stage] or ()) and not self.reads(stage, name)

    def value(self, stage: str, name: str) -> Any:
        """What it will get, as far as can be told."""
        own = self._omni.ready(stage).schemas.get(name, {}).get("default")
        given = self._graph.inputs(stage, {REQUEST: self.inputs}) | self.params.get(stage, {})
        return (self.part.config.stages[stage].defaults | given).get(name, own)

    def reads(self, stage: str, name: str) -> bool:
        """Whether the config says where this field goes."""
        return name in self._fields or bool(self._input_for(stage, name))

    def _input_for(self, stage: str, name: str) -> str | None:
        wire = (self._graph.wiring[stage] or {}).get(name)
        own = (r.path[0] for r in (wire.references if wire else ()) if r.origin == REQUEST)
        return next(own, name if name in self._graph.named_inputs else None)

    def put(self, stage: str, name: str, value: Any, field: str | None = None) -> None:
        """`field` is the client's word for it. None sets nothing."""
        field = field or name
        if value is None:
            return
        if place := self._fields.get(field) or self._fields.get(name):
            stage, _, name = place.partition(".")
        elif input := self._input_for(stage, name):
            self.inputs[input] = value
            wiring = self._graph.wiring[stage]
            if wiring is None or name in wiring or name not in self._names(stage):
                return
        elif self.is_fed(stage, name):
            raise invalid(field, f"stage {stage!r} gets its `{name}` from another stage")
        elif not self.takes(stage, name):
            raise invalid(
                field, f"stage {stage!r}: {unknown('argument', name, self._names(stage))}"
            )
        home = self.inputs if stage == REQUEST else self.params.setdefault(stage, {})
        if home.setdefault(name, value) is not value and home[name] != value:
            raise invalid(field, f"`{name}` is given twice, with different values")

    def _names(self, stage: str) -> frozenset[str]:
        return self._omni.ready(stage).signature.names

    def put_prompt(self, text: Any) -> None:
        """Into the graph, wherever that takes its text."""
        if "prompt" in self._fields:
            self.put(self.stages[0], "prompt", text)
            return
        names = self._graph.named_inputs.difference(_MEDIA)
        for stage, wiring in self._graph.wiring.items():
            signature = self._omni.ready(stage).signature
            if wiring is None:
                own = signature.text_argument or ("prompt" if signature.takes_any else None)
                names |= {own} if own else signature.required.difference(_MEDIA)
        if "prompt" not in names and len(names) > 1:
            names = {self._input_for(s, "prompt") or "" for s in self._graph.order} - {""} or names
        if "prompt" in names or len(names) == 1:
            self.inputs["prompt" if "prompt" in names else min(names)] = text
        elif names:
            problem = f"it could be any of the inputs {', '.join(sorted(names))}"
            raise invalid("prompt", f"{problem}; the route's `fields` in the config can say which")
        elif text:
            raise invalid("prompt", "this pipeline reads no text; leave it empty")

    def put_size(self, stage: str, size: Any) -> None:
        if size in (None, "auto"):
            return
        if not (
            sides := re.fullmatch(r"(\d{1,9})[x*\u00d7](\d{1,9})", str(size).lower(), re.ASCII)
        ):
            raise invalid("size", f"expected WIDTHxHEIGHT or auto, got {size!r}")
        self.put(stage, "width", int(sides[1]), "size")
        self.put(stage, "height", int(sides[2]), "size")

    def put_extras(self, extras: Mapping[str, Any]) -> None:
        """Each goes to the first of the targets' stages that takes it."""
        for field, value in extras.items():
            name = _ALIASES.get(field, field)
            if _NATIVE.fullmatch(name):
                raise invalid(field, "this route cannot answer with that; /v1/generate can")
            if name == "lora" and self._put_adapters(value):
                continue
            takers = (stage for stage in self.stages if self.takes(stage, name))
            self.put(next(takers, self.stages[0]), name, value, field)

    def _put_adapters(self, lora: Any) -> bool:
        """Each goes to the stages that have an adapter of its name."""
        stages = [stage for stage in self.part.config.stages if self._omni.ready(stage).takes_lora]
        if not stages or self.reads(self.stages[0], "lora"):
            return False
        for name, scale in _adapters(lora).items():
            owners = [stage for stage in stages if name in self._omni.adapters(stage)]
            if not owners:
                known = {each for stage in stages for each in self._omni.adapters(stage)}
                raise invalid("lora", unknown("adapter", name, known))
            for stage in owners:
                if not isinstance(
                    own := self.params.setdefault(stage, {}).setdefault("lora", {}), dict
                ):
                    raise invalid("lora", f"it is given in `params.{stage}` too")
                own[name] = scale
        for stage in stages if lora in ({}, []) else ():
            self.params.setdefault(stage, {}).setdefault("lora", {})
        return True

    def request(self, index: int = 0) -> Request:
        """Each of several from one order has a seed of its own."""
        body, params = self._body, self.params
        seed = None if body.seed is None else body.seed + index
        for stage in self.stages if seed is not None else ():
            options = self.part.config.stages[stage]
            # The request's seed yields to a default, and does not reach a function by itself.
            wants = isinstance(options, FunctionOptions) and "seed" in self._names(stage)
            if (wants or "seed" in options.defaults) and not self.is_fed(stage, "seed"):
                params = params | {stage: {"seed": seed} | params.get(stage, {})}
        return Request(
            dict(self.inputs),
            seed,
            params,
            timeout=body.timeout,
            priority=body.priority,
            cache_salt=body.cache_salt,
        )


def _adapters(lora: Any) -> dict[str, Any]:
    """A name, {name: scale}, vLLM-Omni's {"name": …, "scale": …}, or a list of those."""
    match lora:
        case str():
            return {lora: 1.0}
        case list():
            return {name: scale for each in lora for name, scale in _adapters(each).items()}
        case dict() if any("path" in key and isinstance(v, str) for key, v in lora.items()):
            raise invalid("lora", "a request cannot name a path; give a registered adapter's name")
        case {"name": str(name), **rest} if rest.keys() <= {"scale"}:
            return {name: rest.get("scale", 1.0)}
        case dict() if all(type(scale) in (int, float) for scale in lora.values()):
            return lora
    raise invalid("lora", 'expected a name, {"name": NAME, "scale": 0.8} or {NAME: 0.8}')
