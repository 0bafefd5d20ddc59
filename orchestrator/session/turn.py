"""One turn of a session from Python: an ordinary request, whose messages join the history."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from ...stages.types.tools import assistant_message
from ...transport.errors import InvalidRequest, OmniError
from ...transport.messages import StageDone
from ..config.arguments import TurnOptions, check_inputs, named_inputs, wanted_outputs
from ..request.actions import Ack
from ..request.mailbox import Mailbox
from ..request.state import Subscription
from ..results import Event, Outcome, Request, Result
from .history import Item, checked_messages
from .plans import Plan, for_inputs, for_messages, user_message
from .state import SessionState


class Turn:
    """Submits the request, and changes the history only once it has a result.

    `events` gets that result and, if the turn `streams`, the events before it."""

    def __init__(
        self,
        state: SessionState,
        request: Request,
        *,
        streams: bool,
        keep_items: bool,
        on_end: Callable[[], None],
    ) -> None:
        self.events: Mailbox[Event] = Mailbox()
        self._state, self._streams, self._on_end = state, streams, on_end
        self.has_ended = False
        self._outputs: dict[str, Any] = {}
        self._earlier, self._new = list(state.history), list[Item]()
        self._wanted = state.roles.config.outputs
        if request.outputs is not None:  # The answer is needed for the history in any case.
            self._wanted = wanted_outputs(state.roles.config, request.outputs)
            outputs = [*self._wanted, state.roles.writer.output.origin]
            request = structs.replace(request, outputs=outputs)
        plan = self._plan = self._planned(request)
        streamed = plan.subgraph.stages if streams else ()
        self.runner = state.pipeline.submit(
            plan.request,
            self._end,
            subscription=Subscription(self._on_event, streamed, keep_items),
            subgraph=plan.subgraph,
            turn=TurnOptions(state.affinity, plan.known),
        )

    def _planned(self, request: Request) -> Plan:
        roles, history = self._state.roles, [item.message for item in self._earlier]
        inputs = named_inputs(request.inputs)
        if "history" in inputs:
            raise InvalidRequest("history: the session keeps it; pass it to `session(history=...)`")
        if "messages" in inputs:
            if not (new := checked_messages("messages", inputs.pop("messages"))):
                raise InvalidRequest("messages: expected at least one")
        elif plan := for_inputs(roles, request, history):
            return plan
        else:
            new = checked_messages("prompt", [user_message(inputs.pop("prompt", ""), inputs)])
        check_inputs(roles.config, inputs)
        self._new = [Item(message) for message in new]
        self._new[-1].unread = new[-1]["role"] == "user"
        self._state.history.fitting(self._earlier + self._new)  # Refuse it before any work.
        settings = structs.replace(request, inputs=inputs)
        return for_messages(roles, settings, history + new, "outputs", unread=self._new[-1].unread)

    def _on_event(self, event: Event, ack: Ack) -> None:
        if isinstance(event, StageDone):
            self._outputs[event.stage] = event.output
        if self._streams:
            self.events.put(event, ack)
        else:
            ack()

    def _end(self, outcome: Outcome) -> None:
        try:
            self.events.finish(self._recorded(outcome) if isinstance(outcome, Result) else outcome)
        except Exception as error:
            if isinstance(error, OmniError):
                error.outputs = outcome.outputs
            self.events.finish(error)
        finally:
            self.has_ended = True
            self._on_end()

    def _recorded(self, result: Result) -> Result:
        plan, outputs, history = self._plan, self._outputs, self._state.history
        if (answer := plan.answer(outputs)) is not None:
            new = self._new
            if not new or new[-1].unread:
                new = [*new[:-1], Item(plan.question(outputs))]
            history.add([*new, Item(assistant_message(answer, plan.calls(outputs)))])
            history.drop(self._earlier + new, plan.dropped(outputs))
        wanted = {name: each for name, each in result.outputs.items() if name in self._wanted}
        warnings = [*result.warnings, *history.take_warnings()]
        return structs.replace(result, outputs=wanted, warnings=warnings)
