"""Times /v1/embeddings against the library's offline `encode` and the server infinity-emb."""

import asyncio
import base64
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from sentence_transformers import SentenceTransformer

from .client import Route, connected
from .programs import Program, free_port, omnistage_server
from .scores import Score, Timed, best, contest, score
from .transcripts import STORY

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
CLIENTS = 64
TEXTS = 768
BATCH_SIZES = (2, 4, 8, 16)  # Each peer runs with the best of these.
# It needs older versions of our dependencies, so the Makefile gives it an environment of its own.
INFINITY = Path(sys.prefix, "infinity/bin/infinity_emb")
Embedder = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int) -> list[str]:
    """Return texts of 3 to 200 words. As in search, there are more short ones than long ones."""
    chance, words = random.Random(0), STORY.split()
    lengths = (round(3 * (200 / 3) ** chance.random()) for _ in range(count))
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


def _route(path: str, model: str) -> Route:
    def read(answer: Any) -> np.ndarray:
        return np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")

    fixed = {"model": model, "encoding_format": "base64"}
    return Route(free_port(), path, lambda text: fixed | {"input": text}, read)


def _by_clients(route: Route, texts: list[str]) -> np.ndarray:
    """Embed the texts through `CLIENTS` connections, each of which sends one text at a time."""
    waiting, rows = enumerate(texts), {}

    async def client() -> None:
        async with connected(route) as connection:
            for index, text in waiting:
                rows[index] = await connection.ask(text)

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    uvloop.run(everyone())
    return np.stack([rows[index] for index in range(len(texts))])


@contextmanager
def _omnistage(model: str, device: str) -> Iterator[Embedder]:
    route = _route("/v1/embeddings", model)
    with omnistage_server(model, route.port, "--set", f"model.device={device}") as server:
        server.until(partial(route.attempt, "Ready?"))
        yield partial(_by_clients, route)


@contextmanager
def _infinity(model: str, device: str, batch_size: int) -> Iterator[Embedder]:
    route = _route("/embeddings", model)
    flags = {"model-id": model, "device": device, "batch-size": batch_size, "port": route.port}
    flags |= {"host": "127.0.0.1", "engine": "torch", "dtype": "float32", "log-level": "error"}
    command = [INFINITY, "v2", *(f"--{name}={value}" for name, value in flags.items())]
    env = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    env["INFINITY_HOME"] = str(INFINITY.parents[1] / "home")
    with Program(*command, "--no-model-warmup", env=env) as server:
        server.until(partial(route.attempt, "Ready?"))
        yield partial(_by_clients, route)


def _timed(embed: Embedder, texts: list[str], _round: int = 0) -> Timed:
    began = time.perf_counter()
    return embed(texts), time.perf_counter() - began


def _best_size(name: str, embedders: dict[int, Embedder], texts: list[str]) -> int:
    trials = {}
    for size, embed in embedders.items():
        embed(texts[:8])
        trials[str(size)] = _timed(embed, texts)[1]
    return int(best(f"The batch size of {name}", trials))


def _same(theirs: np.ndarray, ours: np.ndarray) -> bool:
    return theirs.shape == ours.shape and bool(np.abs(theirs - ours).max() < 1e-4)


def run(
    repeats: int, device: str, models: tuple[str, ...] = MODELS, count: int = TEXTS
) -> list[Score]:
    texts, scores = mixed_texts(count), []
    for model in models:
        name = f"{model.partition('/')[2]}, {count} texts from {CLIENTS} clients"
        stock = SentenceTransformer(model, device=device)
        offline: dict[int, Embedder] = {n: partial(stock.encode, batch_size=n) for n in BATCH_SIZES}
        with ExitStack() as stack:
            servers = {n: stack.enter_context(_infinity(model, device, n)) for n in BATCH_SIZES}
            size = _best_size("infinity-emb", servers, texts)
        with _infinity(model, device, size) as infinity, _omnistage(model, device) as omnistage:
            embedders = {
                "offline encode": offline[_best_size("offline encode", offline, texts)],
                "infinity-emb": infinity,
                "omnistage": omnistage,
            }
            timed = {key: partial(_timed, embed, texts) for key, embed in embedders.items()}
            library, peer, ours = contest(name, timed, repeats, _same).values()
        scores.append(score(f"offline encode: {name}", library, ours, 0.9))
        scores.append(score(f"infinity-emb: {name}", peer, ours, 1))
    return scores
