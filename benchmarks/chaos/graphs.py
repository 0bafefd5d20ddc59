"""The graphs that a chaos run can use, their requests, and when two results are the same."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from omnistage import Request, Result
from omnistage.orchestrator.config.loading import Source, read_source
from training.sentences import SENTENCES

from .model import TOKEN_BYTES, random_words, save_model

STEPS = Path(__file__).with_name("steps.py")
# Kills here come far more often than the default of two retries is meant for.
HARDY = {"replicas": 2, "retries": 8, "heartbeat_timeout": 1, "max_restarts": 10}
# Replicas that restart would fight the others for cores. A standby process starts on a timer, so
# the numbers of processes and descriptors would differ between two rounds without any leak.
MODEL = {"threads": 1, "standby": False}


@dataclass
class Graph:
    """A pipeline, its valid and malformed requests, and the part of a result that is compared."""

    config: Any
    request: Callable[[int], Request]
    malformed: list[Request]
    summary: Callable[[Result], tuple[Any, ...]]  # starts with the text that is streamed
    distinct: int | None = None  # requests repeat after so many
    calm_config: Any = None  # for the undisturbed run, if that is not `config`
    turn_share: float = 0  # of the requests, those that are a session's turns
    # How often a result has used each feature, and the counts that the stages have kept.
    count_result: Callable[[Result], dict[str, int]] = lambda _: {}
    count_stages: Callable[[], dict[str, int]] = dict


def same(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """Compare two summaries. Pictures may differ by 1 of 255, as they do between batch sizes."""
    return all(
        np.abs(x.astype(int) - y).max() <= 1 if isinstance(x, np.ndarray) else x == y
        for x, y in zip(a, b, strict=True)
    )


def _refused() -> list[Request]:
    deep: list[Any] = []
    for _ in range(300):
        deep = [deep]
    inputs: list[Any] = [{"promt": "x"}, {"prompt": object()}, {"prompt": deep}, 7]
    return [*map(Request, inputs), Request("x", seed=-1), Request("x", params={"nobody": {}})]


def stage(name: str, **options: Any) -> dict[str, Any]:
    return {"type": "function", "call": f"{STEPS}:{name}", **HARDY, **options}


def functions() -> Graph:
    """Return a graph of three function stages with plain edges."""

    def summary(result: Result) -> tuple[Any, ...]:
        picture = result["paint"].value
        ends = int(picture[0]), int(picture[-1])
        return "".join(result["write"].value), *ends, *result["frame"].value

    stages = {
        "write": stage("write", inputs={"prompt": "request.prompt"}, max_batch_size=8),
        "paint": stage("paint", inputs={"text": "write.value.0"}, batched=True, max_batch_size=8),
        "frame": stage("frame", inputs={"text": "write.value.1", "picture": "paint.value"}),
    }
    malformed = [*_refused(), Request("raise")]
    return Graph({"stages": stages}, lambda n: Request(f"number {n}", n), malformed, summary)


def streams() -> Graph:
    """Return a graph that paints each token as it comes, and streams the pictures on."""

    def summary(result: Result) -> tuple[Any, ...]:
        return "".join(result["write"].value), *result["fold"].value

    tokens = {"from": "write.value", "stream": "token", "each": True}
    stages = {
        "write": stage("write", inputs={"prompt": "request.prompt"}, max_batch_size=8),
        "paint": stage("paint", inputs={"text": tokens}, batched=True),
        "fold": stage("fold", inputs={"pictures": {"from": "paint.value", "stream": "chunk"}}),
    }
    config = {"stages": stages, "outputs": ["write", "fold"]}
    malformed = [*_refused(), Request("raise")]
    return Graph(config, lambda n: Request(f"number {n}", n), malformed, summary)


def quickstart() -> Graph:
    """Return the real quick start. The writer samples, so a retry must repeat its draws."""
    source = read_source("quickstart")
    stages = {name: {**stage, **HARDY} for name, stage in source.data["stages"].items()}
    for name in ("writer", "painter"):
        stages[name] |= MODEL

    def request(number: int) -> Request:
        return Request(
            SENTENCES[number % len(SENTENCES)][0], number, {"writer": {"temperature": 1}}
        )

    def summary(result: Result) -> tuple[Any, ...]:
        return result["writer"].text, np.asarray(result["painter"].images[0])

    config = Source({**source.data, "stages": stages}, source.origin, source.folder)
    malformed = [*_refused(), Request("x", params={"painter": {"max_sequence_length": 9999}})]
    return Graph(config, request, malformed, summary, distinct=256)


def features() -> Graph:
    """Return a graph with sessions, calls, preemption and the result cache.

    A language model samples a text, for which a function makes calls. The undisturbed run
    has no result cache and ample KV memory, so it computes each result in one go."""
    folder = TemporaryDirectory(prefix="omnistage-chaos-")  # It lasts as long as `count_stages`.
    (preemptions := Path(folder.name, "preemptions")).touch()

    def request(number: int) -> Request:
        draws = random.Random(number)
        params = {"writer": {"temperature": 1, "max_tokens": draws.randint(4, 24)}}
        return Request(random_words(draws, 2, 8), number, params)

    def summary(result: Result) -> tuple[Any, ...]:
        return result["writer"].text, result["branch"].value

    def count_result(result: Result) -> dict[str, int]:
        reused = result.stats["writer"].reused
        return {
            "calls": sum(map(len, result["branch"].value)),
            "cache hits at writer": reused,
            "cache misses at writer": not reused,
            "cache hits at judge": result.stats["judge"].reused,
        }

    def count_stages() -> dict[str, int]:
        return {"preemptions": Path(folder.name, preemptions.name).stat().st_size}

    writer = {"type": "text", "model": save_model(Path(folder.name, "model")), **MODEL}
    stages = {
        "writer": writer | {"inputs": {"prompt": "request.prompt"}},
        "branch": stage(
            "branch", inputs={"text": "writer.text"}, calls=["writer", "paint", "judge"]
        ),
        "paint": stage("paint", batched=True),
        "judge": stage("judge", reuse=True),
    }
    calm = {"stages": stages, "outputs": ["writer", "branch"]}
    cramped = {
        "kv_cache_memory": 192 * TOKEN_BYTES,  # The longest conversation has 128 tokens.
        "worker_extension": f"{STEPS.with_name('preemptions.py')}:CountPreemptions",
        "env": {"PREEMPTIONS": str(preemptions)},
    }
    config = calm | {
        "stages": stages | {"writer": stages["writer"] | HARDY | cramped},
        "result_cache": str(Path(folder.name, "results")),
    }
    # This request fails in a callee, once the language model has answered.
    failing = Request("w1", params={"writer": {"max_tokens": 2}, "judge": {"fails": True}})
    return Graph(
        config,
        request,
        [*_refused(), *[failing] * 6],
        summary,
        distinct=5003,
        calm_config=calm,
        turn_share=0.4,
        count_result=count_result,
        count_stages=count_stages,
    )


GRAPHS = {
    "features": features,
    "functions": functions,
    "streams": streams,
    "quickstart": quickstart,
}
