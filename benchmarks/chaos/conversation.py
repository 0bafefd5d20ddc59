"""One client's session, whose history must follow that of the undisturbed run."""

from typing import Any, NamedTuple

from omnistage import Orchestrator, Request

from .graphs import Graph

TURNS = 4


class Turn(NamedTuple):
    """A turn of the undisturbed run, with the history that it left."""

    request: Request
    summary: tuple[Any, ...]
    history: list[dict[str, Any]]


async def record(omni: Orchestrator, graph: Graph, number: int) -> list[Turn]:
    """Hold the conversation of this number, and return its turns."""
    turns = []
    async with omni.session() as session:
        for request in map(graph.request, range(number * TURNS, (number + 1) * TURNS)):
            result = await session.generate(
                request.inputs, seed=request.seed, params=request.params
            )
            turns.append(Turn(request, graph.summary(result), session.history))
    return turns


class Conversation:
    """Repeats a recorded conversation. A turn that did not finish is the next turn again."""

    def __init__(self, omni: Orchestrator, turns: list[Turn]) -> None:
        self.session = omni.session()
        self.turns = list(turns)  # Those that are left.
        self._history: list[dict[str, Any]] = []

    def advance(self) -> bool:
        """Move on if the history is the one after the next turn, and return whether it is."""
        if self.session.history != self.turns[0].history:
            return False
        self._history = self.turns.pop(0).history
        return True

    def is_unchanged(self) -> bool:
        return self.session.history == self._history
