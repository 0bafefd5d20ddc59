"""The soak. Clients start at a steady rate, and each round ends with a sample at rest."""

import asyncio
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import httpx2
import psutil

from ..chaos.model import save_model
from ..peers.programs import Program, free_port
from .clients import FILLED, Client, Shared
from .growth import Sample, usage_of, warm_up_rounds
from .pipelines import write_configs
from .realtime import converse
from .reference import Reference

HUNG_S = 120
# Of each 100 clients, how many are of each kind. All but `realtime` are methods of `Client`.
KINDS = {
    "chat": 14,
    "streamed_chat": 14,
    "responses": 10,
    "images": 5,
    "embeddings": 8,
    "speech": 5,
    "transcription": 5,
    "generate": 8,
    "realtime": 8,
    "status": 4,
    "malformed": 10,
    "leaving_mid_stream": 6,
    "leaving_mid_body": 2,
    "slow_reader": 1,
}
_HELD = re.compile(r"^omnistage_(?:requests_held|sessions|stage_running)\b.* (\S+)$", re.MULTILINE)


class SoakRun:
    """Starts the server, runs the clients against it, and records their faults and the samples."""

    def __init__(self, seed: int) -> None:
        self._draws = random.Random(seed)
        self._kinds: list[str] = []  # Those that are left of the current 100.
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.samples: list[Sample] = []
        self.missing_from_warm_up: list[str] = []  # Kinds of clients, and signs of full stores.
        self.core_share = 0.0  # The CPU time of the server and the clients, for each second.

    async def run(self, seconds: float, rate: float, rounds: int) -> None:
        with TemporaryDirectory(prefix="omnistage-soak-") as folder:
            model, port = save_model(Path(folder, "model")), free_port()
            self._url, configs = f"http://127.0.0.1:{port}", write_configs(Path(folder), model)
            command = [sys.executable, "-m", "omnistage", "serve", *configs, "--port", port]
            with Program(*command) as server:
                self._shared = Shared(port, Reference(model), self.counts)
                server.until(self._is_ready)
                processes = [psutil.Process(), *server.processes()]
                began, cpu_s = time.monotonic(), _cpu_seconds(processes)
                for round in range(1, rounds + 1):
                    await self._round(int(seconds * rate / rounds), rate)
                    self.samples.append(await self._sample(server))
                    if round == warm_up_rounds(rounds):
                        wanted = (*KINDS, *FILLED)
                        self.missing_from_warm_up = [n for n in wanted if not self.counts[n]]
                self.core_share = (_cpu_seconds(processes) - cpu_s) / (time.monotonic() - began)

    def _is_ready(self) -> bool | None:
        try:
            return httpx2.get(f"{self._url}/health", trust_env=False).is_success or None
        except httpx2.TransportError:
            return None

    def _connections(self, kept_alive: int) -> httpx2.AsyncClient:
        limits = httpx2.Limits(max_keepalive_connections=kept_alive)
        return httpx2.AsyncClient(base_url=self._url, limits=limits, timeout=None, trust_env=False)

    async def _round(self, clients: int, rate: float) -> None:
        """Start clients at random moments, on kept or fresh connections, and wait for them all."""
        async with (
            self._connections(16) as kept,
            self._connections(0) as fresh,
            asyncio.TaskGroup() as group,
        ):
            due = time.monotonic()
            for _ in range(clients):
                if not self._kinds:
                    self._kinds = self._draws.sample([*KINDS], 100, counts=[*KINDS.values()])
                http, seed = self._draws.choice([kept, fresh]), self._draws.getrandbits(64)
                group.create_task(self._client(self._kinds.pop(), http, random.Random(seed)))
                due += self._draws.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())

    async def _client(self, kind: str, http: httpx2.AsyncClient, draws: random.Random) -> None:
        try:
            with anyio.fail_after(HUNG_S):
                if kind == "realtime":
                    await converse(self._shared, draws)
                else:
                    await getattr(Client(self._shared, http, draws), kind)()
        except TimeoutError:
            self.faults.append(f"{kind}: it hung")
        except Exception as error:  # An answer of the wrong shape can raise anything.
            self.faults.append(f"{kind}: {error!r}")
        self.counts[kind] += 1

    async def _sample(self, server: Program) -> Sample:
        """Wait until the server holds no request or session, and then sample each process."""
        async with self._connections(0) as http:
            with anyio.move_on_after(HUNG_S) as waiting:
                while any(map(float, _HELD.findall((await http.get("/metrics")).text))):
                    await asyncio.sleep(0.1)
            if waiting.cancelled_caught:
                self.faults.append(
                    "the server holds requests or sessions of clients that have gone"
                )
        await asyncio.sleep(2)  # The server has yet to close the last connection, and to free it.
        own, *stages = server.processes()
        titles = {" ".join(each.cmdline()).split()[1]: each for each in stages}  # omnistage NAME:0
        return {name: usage_of(each.pid) for name, each in {"server": own, **titles}.items()}


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running())
