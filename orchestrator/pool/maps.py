"""The `each` maps that are under way at one stage."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from ...stages.client import StageClient, ids
from ...transport.codec import shared_value
from ...transport.messages import Share
from ...transport.values.copying import size_of
from .stage_request import RequestOwner, StageRequest

MIN_SHARED_BYTES = 16 * 2**10


@dataclass(slots=True)
class _Map:
    """The large arguments that all items of a map have in common, and who has been sent them."""

    share: Share
    clients: set[StageClient] = field(default_factory=set)


class Maps:
    """Sends a map's large common arguments once to each replica, and lets a change to the stage
    wait until no map is partly done."""

    def __init__(self) -> None:
        self.started: set[RequestOwner] = set()  # those of which an item has reached a replica
        self.finishing: asyncio.Event | None = None  # exists while `finish` waits
        self._shared: dict[RequestOwner, _Map] = {}

    def begin(self, owner: RequestOwner, inputs: dict[str, Any], params: dict[str, Any]) -> None:
        share = Share(next(ids), _large(inputs), _large(params))
        if share.inputs or share.params:
            self._shared[owner] = _Map(share)

    def prepare(self, item: StageRequest, client: StageClient) -> None:
        """Make sure that `client` has the common arguments, and have the item refer to them."""
        self.started.add(item.owner)
        if (shared := self._shared.get(item.owner)) is None:
            return
        share, message = shared.share, item.message
        if client not in shared.clients:
            _send(client, share)
            shared.clients.add(client)
        inputs = {name: shared_value(share.id, "inputs", name) for name in share.inputs}
        params = {name: shared_value(share.id, "params", name) for name in share.params}
        item.message = structs.replace(
            message, inputs=message.inputs | inputs, params=message.params | params
        )

    def end(self, owner: RequestOwner) -> None:
        self.started.discard(owner)
        if self.finishing:
            self.finishing.set()
        if shared := self._shared.pop(owner, None):
            for client in shared.clients:
                _send(client, Share(shared.share.id, {}, {}))

    async def finish(self) -> None:
        """Return once no map is partly done. Meanwhile the pool dispatches only their items."""
        self.finishing = asyncio.Event()
        try:
            while self.started:
                self.finishing.clear()
                await self.finishing.wait()
        finally:
            self.finishing = None


def _send(client: StageClient, share: Share) -> None:
    client.send(share)
    client.flush()  # a Share must end its frame


def _large(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if size_of(v, on_loan=False) >= MIN_SHARED_BYTES}
