"""Sends the large arguments that all items of an `each` map have in common once to each replica."""

from typing import Any

from ...stages.client import StageClient, ids
from ...transport.codec import shared_value
from ...transport.messages import Share
from ...transport.values.copying import size_of

LEAST_SHARED_BYTES = 16 * 2**10


class SharedArguments:
    """`inputs` and `params` are references, which an item sends in place of the values."""

    def __init__(self, inputs: dict[str, Any], params: dict[str, Any]) -> None:
        share = self._share = Share(next(ids), _large(inputs), _large(params))
        self.inputs = {name: shared_value(share.id, "inputs", name) for name in share.inputs}
        self.params = {name: shared_value(share.id, "params", name) for name in share.params}
        self._clients: set[StageClient] = set()

    def send_to(self, client: StageClient) -> None:
        if client not in self._clients:
            _send(client, self._share)
            self._clients.add(client)

    def close(self) -> None:
        while self._clients:
            _send(self._clients.pop(), Share(self._share.id, {}, {}))


def _send(client: StageClient, share: Share) -> None:
    client.send(share)
    client.flush()  # a Share must end its frame


def _large(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if size_of(v, on_loan=False) >= LEAST_SHARED_BYTES}
