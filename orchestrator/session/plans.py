"""Builds the request of one turn, and reads the turn's messages from the stages' outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from ...stages.types.history import Message, as_parts
from ...stages.types.tools import ToolCall
from ...transport.errors import InvalidRequest
from ...transport.values.audio import Audio
from ...transport.values.copying import snapshot
from ...transport.values.references import dereference
from ..config.arguments import named_inputs
from ..config.references import ABSENT, REQUEST, Reference, follow
from ..config.schema import Config
from ..results import Params, Request
from ..routes.answers import flatten, tool_calls_of
from ..routes.arguments import Arguments
from ..routes.targets import Target
from .history import checked_messages, text_in
from .roles import FILES, MESSAGE_ARGUMENTS, Roles, Scope

Values = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """A request, the subgraph that it runs, and the outputs that are known beforehand."""

    roles: Roles
    request: Request
    subgraph: Config
    known: Values = field(default_factory=dict)

    def question(self, outputs: Values) -> Message:
        """Return the user's message as the language model read it, before any `transform`."""
        roles, stage = self.roles, self.roles.writer.stage
        values: Values = {REQUEST: self.request.inputs, **outputs}
        read = {**(self.request.params or {}).get(stage, {})}
        read |= dereference(self.subgraph.graph.inputs(stage, values))
        if isinstance(messages := read.get("messages"), list) and messages:
            return checked_messages("messages", messages[-1:])[0]
        text = read.get(roles.ready(stage).signature.text_argument or "prompt")
        if not isinstance(text, str):  # A template's fields or a transform have made the prompt.
            heard = follow(roles.listener.output, outputs) if roles.listener else None
            texts = [heard] if isinstance(heard, str) else values[REQUEST].values()
            text = "\n".join(each for each in texts if isinstance(each, str))
        names = (name for kind in FILES if roles.writer_reads(kind) for name in FILES[kind])
        message: Message = snapshot(user_message(text, {n: read[n] for n in names if n in read}))
        return message

    def answer(self, outputs: Values) -> str | None:
        """Return the chat route's answer, or None if its stage did not run."""
        source = self.roles.writer.output
        if (value := follow(source, outputs)) is ABSENT:
            return None
        return ("\n" if source.gathers else "").join(map(str, flatten(value)))

    def calls(self, outputs: Values) -> list[ToolCall]:
        return tool_calls_of(outputs.get(self.roles.writer.stage))

    def dropped(self, outputs: Values) -> int:
        """Return how many old messages the language model left out."""
        return getattr(outputs.get(self.roles.writer.stage), "dropped_messages", None) or 0


def user_message(text: Any, inputs: Values) -> Message:
    """Make a message of a text and the files among these inputs, which it removes from them."""
    parts = []
    for kind, names in FILES.items():
        for given in (inputs.pop(name) for name in names if name in inputs):
            files = [given] if kind == "video" else flatten(given)  # A video may be a list.
            parts += [{"type": kind, kind: file} for file in files]
    content = parts + [{"type": "text", "text": text}] * bool(text) if parts else text
    return {"role": "user", "content": content}


def for_transcript(roles: Roles, settings: Request, clip: Audio) -> Plan:
    """Plan the transcription of a turn. `settings` is a request that lacks the turn itself."""
    assert roles.listener is not None
    subgraph = roles.subgraph("transcript", False)
    arguments = Arguments(subgraph, roles.ready, settings.params or {}, roles.listener)
    arguments.put("audio", clip)
    return _plan(roles, settings, arguments, subgraph)


def for_prefix(roles: Roles, settings: Request, history: list[Message]) -> Plan:
    """Plan a request that only puts the history into the language model's prefix cache."""
    subgraph, stage = roles.subgraph("prefix", True), roles.writer.stage
    target = Target(stage, Reference(stage, ("text",)), None, {})
    arguments = Arguments(subgraph, roles.ready, settings.params or {}, target)
    # A template fills only the last message, so the values of its fields do not matter here.
    unfed = arguments.ready.signature.required.difference(subgraph.stages[stage].edges)
    messages = [*history, {"role": "user", "content": ""}]
    own = {"messages": messages, "max_tokens": 1, "allow_partial": True, "fit_history": True}
    arguments.params[stage] = dict.fromkeys(unfed, "") | arguments.params.get(stage, {}) | own
    return _plan(roles, settings, arguments, subgraph)


def for_inputs(roles: Roles, request: Request, history: list[Message]) -> Plan | None:
    """Plan a turn that has the graph's own inputs. Return None if it must be made of messages."""
    arguments = _arguments(roles, request, "outputs")
    graph, inputs = arguments.subgraph.graph, named_inputs(request.inputs)
    is_unread = graph.request_inputs is not None and "prompt" not in graph.request_inputs
    if "prompt" in inputs and (is_unread or ("audio" not in inputs and roles.needs_audio)):
        return None
    if not arguments.takes("history"):
        return None
    arguments.inputs |= inputs  # These are not filtered, so that a misspelt name is refused.
    arguments.put("history", history or None)
    return _plan(roles, request, arguments, arguments.subgraph)


def for_messages(
    roles: Roles,
    settings: Request,
    messages: list[Message],
    scope: Scope,
    *,
    unread: bool,
    heard: tuple[Audio, Values] | None = None,
) -> Plan:
    """Plan the answer to these messages.

    If the last is an `unread` one of the user, it enters the graph as a request's inputs do. For
    speech, `heard` has the clip and the listener's output. In other cases, such as a tool's result,
    the language model gets the messages directly, and the other stages read the last question."""
    arguments, stage = _arguments(roles, settings, scope), roles.writer.stage
    if not any(message["role"] == "user" for message in messages):  # Templates insist on one.
        messages, unread = [*messages, {"role": "user", "content": ""}], False
    question = next(message for message in reversed(messages) if message["role"] == "user")
    heard = heard if roles.listener_feeds_writer else None
    if arguments.is_mapped("messages") and not (heard and arguments.takes("history")):
        arguments.put_mapped_messages(messages)
        return _plan(roles, settings, arguments, arguments.subgraph)
    known = _put_question(roles, arguments, question, heard)
    if unread and arguments.takes("history"):
        arguments.put("history", messages[:-1] or None)
        return _plan(roles, settings, arguments, arguments.subgraph, known)
    subgraph, own = roles.subgraph(scope, True), arguments.params.get(stage, {})
    own = {name: value for name, value in own.items() if name not in MESSAGE_ARGUMENTS}
    arguments.params[stage] = own | {"messages": messages}
    arguments.inputs = _read_by(subgraph, arguments.inputs)
    return _plan(roles, settings, arguments, subgraph, known)


def _arguments(roles: Roles, settings: Request, scope: Scope) -> Arguments:
    targets = [roles.writer, roles.voice] if scope == "speech" and roles.voice else [roles.writer]
    arguments = Arguments(
        roles.subgraph(scope, False), roles.ready, settings.params or {}, *targets
    )
    if not (arguments.takes("history") or arguments.declares("messages")):
        raise InvalidRequest(
            f"stage {arguments.stage!r} takes neither `history` nor `messages`, so it cannot hold "
            "a conversation"
        )
    if "fit_history" in arguments.ready.signature.names:
        arguments.put_default("fit_history", True)
    return arguments


def _put_question(
    roles: Roles, arguments: Arguments, question: Message, heard: tuple[Audio, Values] | None
) -> Values:
    """Put a user's message among the inputs, and return the outputs that are known already."""
    text, listener = text_in(question), roles.listener
    for kind, names in FILES.items():
        if files := [part[kind] for part in as_parts(question["content"]) if kind in part]:
            name = next(filter(arguments.is_mapped, names), names[-1 if files[1:] else 0])
            if not arguments.is_fed(name):
                arguments.put(name, files if files[1:] or name == "images" else files[0])
    if listener and (heard or (roles.needs_audio and "audio" not in arguments.inputs)):
        clip, known = heard or roles.as_if_heard(text)
        arguments.at(listener.stage).put("audio", clip)
        return known
    if text or isinstance(question["content"], str):
        arguments.put_prompt(text)
    return {}


def _plan(
    roles: Roles,
    settings: Request,
    arguments: Arguments,
    subgraph: Config,
    known: Values | None = None,
) -> Plan:
    """Join the arguments to the settings, and leave out what is for stages that do not run."""
    unused = roles.config.stages.keys() - subgraph.stages.keys()
    params: Params = {name: own for name, own in arguments.params.items() if name not in unused}
    inputs = _read_by(subgraph, named_inputs(settings.inputs)) | arguments.inputs
    request = structs.replace(settings, inputs=inputs, params=params)
    return Plan(roles, request, subgraph, known or {})


def _read_by(subgraph: Config, inputs: Mapping[str, Any]) -> Values:
    read = subgraph.graph.request_inputs
    return {name: value for name, value in inputs.items() if read is None or name in read}
