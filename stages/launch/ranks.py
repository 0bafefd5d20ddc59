"""A replica's ranks, as if they were one process. Everything is sent to rank 0, which passes it on
in its turn. Each rank answers calls on its own link, and each is watched."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from ...transport.errors import OmniError
from ...transport.messages import (
    Call,
    Dropped,
    Failed,
    Load,
    Message,
    Ready,
    Rendezvous,
    Reply,
    Threads,
)
from ..pins import conflicts
from .launcher import Launcher
from .link import Link, Watcher

Answer = Reply | Failed | Dropped


class RankGroup:
    def __init__(self, load: Load, launchers: Sequence[Launcher], watcher: Watcher) -> None:
        self._watcher = watcher
        self._links: list[Link] = []
        self._readies: dict[int, Ready] = {}
        self._calls: dict[int, tuple[Call, dict[int, Answer]]] = {}
        self._over = False
        self._running = len(launchers)
        try:
            for rank, launcher in enumerate(launchers):
                self._links.append(
                    Link(structs.replace(load, rank=rank), launcher, _Of(self, rank))
                )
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
            self._calls[message.id] = structs.replace(message, args=[], kwargs={}), {}

    def flush(self) -> None:
        self._links[0].flush()

    def close(self) -> None:
        self._over = True
        for link in self._links:
            link.close()

    def kill(self, why: str) -> None:
        for link in self._links:
            link.kill(why)

    def on_message(self, rank: int, message: Message) -> None:
        match message:
            case Reply(id) | Failed(id) | Dropped(id) if id in self._calls:
                call, answers = self._calls[id]
                answers[rank] = message
                if len(answers) == len(self._links):
                    del self._calls[id]
                    self._answer(call, [answers[each] for each in sorted(answers)])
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

    def _answer(self, call: Call, answers: list[Answer]) -> None:
        replies = [answer.value for answer in answers if isinstance(answer, Reply)]
        failed = {rank: each.fault for rank, each in enumerate(answers) if isinstance(each, Failed)}
        changed = any(each.changed for each in answers if not isinstance(each, Dropped))
        if failed:
            rank, fault = next(iter(failed.items()))
            if replies and call.control and call.rank is None:  # their states now differ
                self._links[rank].kill(f"was ended: {call.method} failed on it ({fault.message})")
                return
            if replies:
                fault = structs.replace(fault, message=f"rank {rank}: {fault.message}")
            self._watcher.on_message(Failed(call.id, fault, changed))
        elif not replies:
            self._watcher.on_message(answers[0])
        elif call.answer_from is None:
            self._watcher.on_message(
                Reply(call.id, [each for own in replies for each in own], changed)
            )
        else:
            self._watcher.on_message(Reply(call.id, replies[call.answer_from], changed))

    def on_death(self, error: OmniError) -> None:
        """The others may be waiting for it in a collective, which nothing else would end."""
        if not self._over:
            self.close()
            self.kill("was ended")
            self._watcher.on_death(error)

    def on_exit(self) -> None:
        self._running -= 1
        if not self._running:
            self._watcher.on_exit()


@dataclass
class _Of:
    group: RankGroup
    rank: int

    def on_message(self, message: Message) -> None:
        self.group.on_message(self.rank, message)

    def on_death(self, error: OmniError) -> None:
        self.group.on_death(error)

    def on_exit(self) -> None:
        self.group.on_exit()
