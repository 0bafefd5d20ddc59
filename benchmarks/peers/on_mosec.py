"""Two no-op stages in Mosec. Its own flags say where it listens, and how long a batch waits."""

import os
from typing import Any

import msgspec
from mosec import Server, Worker


class Echo(Worker):  # type: ignore[misc]
    """A stage that returns its input."""

    def deserialize(self, data: bytes) -> Any:
        return msgspec.json.decode(data)

    def forward(self, data: Any) -> Any:
        return data

    def serialize(self, data: Any) -> bytes:
        return msgspec.json.encode(data)


if __name__ == "__main__":
    server = Server()
    for _ in range(2):
        server.append_worker(Echo, max_batch_size=int(os.environ["BATCH"]))
    server.run()
