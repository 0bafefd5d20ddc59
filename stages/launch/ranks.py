"""Presents the links to a replica's ranks as one link.

Every message goes to rank 0, which broadcasts it. Each rank answers calls on its own link, and the
death of any rank is the death of the replica."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from msgspec import structs

from ...transport.calls import Call, Control
from ...transport.errors import OmniError
from ...transport.messages import Dropped, Failed, Load, Message, Ready, Rendezvous, Reply, Threads
from ..pins import conflicts
from .launcher import Launcher
from .link import Link, Watcher


class _OpenCall(NamedTuple):
    """A call that some ranks have yet to answer. Its arguments may be large, so are not kept."""

    method: str
    all_or_none: bool  # A control call to all ranks, which must not succeed on only some.
    answer_from: int | None
    answers: dict[int, Reply | Failed | Dropped]  # By rank.


class RankGroup:
    """Has the interface of a `Link`, and gathers the ranks' `Ready` messages and answers."""

    def __init__(self, load: Load, launchers: Sequence[Launcher], watcher: Watcher) -> None:
        self._watcher = watcher
        self._links: list[Link] = []
        self._readies: dict[int, Ready] = {}
        self._calls: dict[int, _OpenCall] = {}
        self._over = False
        self._running = len(launchers)
        try:
            for rank, launcher in enumerate(launchers):
                on_message = partial(self._on_message, rank)
                own = SimpleNamespace(
                    on_message=on_message, on_death=self._on_death, on_exit=self._on_exit
                )
                self._links.append(Link(structs.replace(load, rank=rank), launcher, own))
        except BaseException:
            self.close()
            raise
        self.codec = self._links[0].codec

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

    def flush(self) -> None:
        self._links[0].flush()

    def close(self) -> None:
        self._over = True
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
                    self._watcher.on_message(structs.replace(self._readies[0], ranks=ranks))
            case Rendezvous():
                for link in self._links[1:]:
                    link.send(message)
            case _:
                self._watcher.on_message(message)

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
            self._watcher.on_message(Failed(id, fault, changed))
        elif not replies:
            self._watcher.on_message(answers[0])
        elif call.answer_from is None:
            values = [value for reply in replies for value in reply]
            self._watcher.on_message(Reply(id, values, changed))
        else:
            self._watcher.on_message(Reply(id, replies[call.answer_from], changed))

    def _on_death(self, error: OmniError) -> None:
        """Kill the other ranks, which may be waiting for the dead one in a collective."""
        if not self._over:
            self.close()
            self.kill("was ended")
            self._watcher.on_death(error)

    def _on_exit(self) -> None:
        self._running -= 1
        if not self._running:
            self._watcher.on_exit()
