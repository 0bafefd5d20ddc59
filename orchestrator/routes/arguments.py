"""Puts a named value where the graph reads it: in a request's inputs, or a stage's parameters."""

from copy import copy
from typing import Any, Self

from ...stages.options.schemas import UNREAD
from ...transport.errors import InvalidRequest, unknown
from ...transport.messages import Ready
from ..config.references import REQUEST
from ..config.schema import Config
from ..results import Params
from .targets import ReadyOf, Target, modes_of

_MEDIA = ("image", "images", "mask_image", "audio", "video")
_MODE_FIELDS = {"text": "text", "audio": "audio", "image": "images"}


class InvalidField(InvalidRequest):
    """A value that no stage would apply. `field` is the caller's name for it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class Arguments:
    """Collects a request field by field, and refuses a field that no stage would apply.

    The methods concern `stage`, which is the first target's; `at` selects another.
    """

    def __init__(self, subgraph: Config, ready: ReadyOf, params: Params, *targets: Target) -> None:
        self.subgraph, self._graph, self._ready_of = subgraph, subgraph.graph, ready
        self.target, self.stages = targets[0], [target.stage for target in targets]
        self.stage = self.target.stage
        self._fields = {name: to for target in targets for name, to in target.fields.items()}
        self.inputs: dict[str, Any] = {}
        self.params = {stage: dict(own) for stage, own in params.items()}
        self._put_modes(targets)

    def _put_modes(self, targets: tuple[Target, ...]) -> None:
        """Tell a model that answers in several ways which one the route needs."""
        for stage in {target.output.origin for target in targets}:
            fields = {t.output.path[:1] for t in targets if t.output.origin == stage}
            modes = modes_of(self._ready_of(stage))
            wanted = [mode for mode in modes if (_MODE_FIELDS.get(mode),) in fields]
            if wanted and not (view := self.at(stage)).is_fed("generation_mode"):
                view.put_default("generation_mode", wanted[-1])

    def at(self, stage: str) -> Self:
        """Return a view of the same request whose methods concern another stage."""
        view = copy(self)
        view.stage = stage
        return view

    @property
    def ready(self) -> Ready:
        return self._ready_of(self.stage)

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
            raise InvalidField(field, f"stage {stage!r} gets its `{name}` from another stage")
        elif not self.takes(name):
            raise InvalidField(field, f"stage {stage!r}: {unknown('argument', name, names)}")
        values = self.inputs if stage == REQUEST else self.params.setdefault(stage, {})
        if values.setdefault(name, value) is not value and values[name] != value:
            raise InvalidField(field, f"`{name}` is given twice, with different values")

    def put_default(self, name: str, value: Any) -> Any:
        """Set one of the stage's parameters unless the request has, and return its value."""
        return self.params.setdefault(self.stage, {}).setdefault(name, value)

    def put_mapped_messages(self, messages: list[dict[str, Any]]) -> None:
        """Give a conversation to a graph that reads `messages`, and its last text as `prompt`."""
        self.put("messages", messages)
        if self.is_mapped("prompt") and isinstance(content := messages[-1]["content"], str):
            self.put_prompt(content)

    def put_prompt(self, text: Any) -> None:
        """Set the request input from which the graph reads its text."""
        if "prompt" in self._fields:
            self.put("prompt", text)
            return
        names = self._graph.named_inputs.difference(_MEDIA)
        for stage, wiring in self._graph.wiring.items():
            signature = self._ready_of(stage).signature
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
            raise InvalidField(
                "prompt", f"{problem}; the route's `fields` in the config can say which"
            )
        elif text:
            self._put_unread_prompt(text)

    def _put_unread_prompt(self, text: Any) -> None:
        raise InvalidField("prompt", "this pipeline reads no text; leave it empty")
