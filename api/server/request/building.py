"""Maps the fields of an OpenAI route onto a request's inputs and its stages' parameters."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...orchestrator.config.arguments import TurnOptions
from ...orchestrator.observer import Observer
from ...orchestrator.results import Request
from ...orchestrator.routes.arguments import Arguments
from ...orchestrator.routes.targets import Target
from ...stages.options.common import MAX_SEED
from ...stages.types.tools import tools_of
from ...transport.errors import unknown
from ..errors import invalid
from .bodies import OpenAIBody

# These parameters ask for outputs that OpenAI's responses cannot hold.
_NATIVE = re.compile(r"return_(latents|trajectory|kv).*|output_type|hidden_states|preview_every")
_ALIASES = {"num_outputs_per_prompt": "n", "max_completion_tokens": "max_tokens"}
# OpenAI's fields that cannot change an answer. They are accepted even if no stage takes them.
_LABELS = re.compile(r"metadata|safety_identifier|prediction|prompt_cache_(key|retention|options)")


class RequestBuilder(Arguments):
    """The arguments of one HTTP call.

    The request runs only the subgraph that `targets` need. With `entry`, the subgraph starts at
    that stage.
    """

    def __init__(
        self, observer: Observer, body: OpenAIBody, *targets: Target, entry: str | None = None
    ) -> None:
        outputs = [r.origin for t in targets for r in (t.output, t.revised_prompt) if r]
        super().__init__(observer.subgraph(outputs, entry), observer.ready, body.params, *targets)
        self._observer, self._body = observer, body
        self.turn: TurnOptions | None = None

    def _put_unread_prompt(self, text: Any) -> None:
        """Where the graph reads only speech, let the text take the transcript's place."""
        roles = self._observer.sessions.roles
        listener = roles.listener and roles.listener.stage
        is_typed = isinstance(text, str) and "audio" not in self.inputs and self.stage != listener
        if listener and listener in self.subgraph.stages and is_typed and roles.needs_audio:
            clip, known = roles.as_if_heard(text)
            self.at(listener).put("audio", clip)
            self.turn = TurnOptions(known=known)
        else:
            super()._put_unread_prompt(text)

    def prepend(self, target: Target) -> None:
        """Give the first claim on fields to a stage that runs only to feed the targets."""
        self.stage, self.stages = target.stage, [target.stage, *self.stages]
        self._fields.update(target.fields)

    def put_optional(self, name: str, value: Any, *no_ops: Any) -> None:
        """Set an argument. A value in `no_ops` is dropped if the stage has no such argument."""
        if value is not None and (value not in no_ops or self.takes(name)):
            self.put(name, value)

    def put_reporting(self, names: Collection[str]) -> None:
        """Turn on a language model's settings that suit a client, but would harm a later stage."""
        if not self._graph.after[self.stage]:
            for name in self.ready.signature.names.intersection(names):
                self.put_default(name, True)

    def put_tools(self, given: Any, warn: Callable[[str], None]) -> None:
        """Put the `tools`, `tool_choice` and `parallel_tool_calls` of a body in a chat's form."""
        tools = tools_of(given)
        if given.tools and self.declares("tools"):
            for name in ("tools", "tool_choice", "parallel_tool_calls"):
                self.put(name, getattr(given, name))
        elif tools and tools.required:
            raise invalid("tool_choice", f"stage {self.stage!r} cannot call tools")
        elif tools:  # Some clients offer their tools with every message.
            warn(f"tools: stage {self.stage!r} cannot call them")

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
                scales = self.at(stage).put_default("lora", {})
                if not isinstance(scales, dict):
                    raise invalid("lora", f"it is given in `params.{stage}` too")
                scales[name] = scale
        for stage in registered if lora in ({}, []) else ():  # That turns `lora_path` off.
            self.at(stage).put_default("lora", {})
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
