"""Presents the links to a replica's ranks as one link.

Every message goes to rank 0, which broadcasts it. Each rank answers calls on its own link, and the
death of any rank is the death of the replica."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec import structs

from ...transport.calls import Call, Control
from ...transport.errors import OmniError
from ...transport.messages import Dropped, Failed, Message, Ready, Rendezvous, Reply, Threads
from ..pins import conflicts
from .launcher import Launcher
from .link import Link, OnDeath, OnMessage


class _OpenCall(NamedTuple):
    """A call that some ranks have yet to answer. Its arguments may be large, so are not kept."""

    method: str
    all_or_none: bool  # A control call to all ranks, which must not succeed on only some.
    answer_from: int | None
    answers: dict[int, Reply | Failed | Dropped]  # By rank.


class RankGroup:
    """Has the interface of a `Link`, and gathers the ranks' `Ready` messages and answers."""

    def __init__(
        self, launchers: Sequence[Launcher], on_message: OnMessage, on_death: OnDeath
    ) -> None:
        self._deliver, self._report_death = on_message, on_death
        self._links: list[Link] = []
        self._rendezvous: dict[int, Rendezvous] = {}
        self._readies: dict[int, Ready] = {}
        self._calls: dict[int, _OpenCall] = {}
        try:
            for rank, launcher in enumerate(launchers):
                self._links.append(Link(launcher, partial(self._on_message, rank), self._on_death))
        except BaseException:
            self.close()
            raise
        self.codec, self.flush = self._links[0].codec, self._links[0].flush
        self.exited = asyncio.gather(*(link.exited for link in self._links), return_exceptions=True)

    @property
    def serving(self) -> bool:
        return all(link.serving for link in self._links)

    @property
    def pids(self) -> list[int]:
        return [link.pids[0] for link in self._links]

    def send(self, message: Message) -> None:
        if isinstance(message, Threads):
            message = Threads(max(1, message.count // len(self._links)))
        self._links[0].send(message)
        if isinstance(message, Call):
            all_or_none = isinstance(message, Control) and message.rank is None
            self._calls[message.id] = _OpenCall(
                message.method, all_or_none, message.answer_from, {}
            )

    def close(self) -> None:
        for link in self._links:
            link.close()

    def kill(self, why: str) -> None:
        for link in self._links:
            link.kill(why)

    def _on_message(self, rank: int, message: Message) -> None:
        match message:
            case Reply(id) | Failed(id) | Dropped(id) if id in self._calls:
                self._calls[id].answers[rank] = message
                if len(self._calls[id].answers) == len(self._links):
                    self._answer(id, self._calls.pop(id))
            case Ready():
                self._readies[rank] = message
                if found := conflicts(next(iter(self._readies.values())).pins, message.pins):
                    self._links[rank].kill(f"loaded other weights than another rank: {found}")
                elif len(self._readies) == len(self._links):
                    ranks = [ready.ranks[0] for _, ready in sorted(self._readies.items())]
                    self._deliver(structs.replace(self._readies[0], ranks=ranks))
            case Rendezvous():
                self._rendezvous[rank] = message
                if len(self._rendezvous) == len(self._links):
                    for link in self._links[1:]:
                        link.send(self._rendezvous[0])
            case _:
                self._deliver(message)

    def _answer(self, id: int, call: _OpenCall) -> None:
        """Combine the ranks' answers to a call into the replica's."""
        answers = [answer for _, answer in sorted(call.answers.items())]
        replies = [answer.value for answer in answers if isinstance(answer, Reply)]
        failed = {rank: each.fault for rank, each in enumerate(answers) if isinstance(each, Failed)}
        changed = any(each.changed for each in answers if not isinstance(each, Dropped))
        if failed:
            rank, fault = next(iter(failed.items()))
            if replies and call.all_or_none:  # The ranks' states now differ.
                self._links[rank].kill(f"was ended: {call.method} failed on it ({fault.message})")
                return
            if replies:
                fault = structs.replace(fault, message=f"rank {rank}: {fault.message}")
            self._deliver(Failed(id, fault, changed))
        elif not replies:
            self._deliver(answers[0])
        elif call.answer_from is None:  # Each rank has answered with a list of one value.
            self._deliver(Reply(id, [value for reply in replies for value in reply], changed))
        else:
            self._deliver(Reply(id, replies[call.answer_from], changed))

    def _on_death(self, error: OmniError) -> None:
        """Kill the other ranks, which may be waiting for the dead one in a collective."""
        self.close()  # First, so that the other links do not report deaths of their own.
        self.kill("was ended")
        self._report_death(error)
