"""Ray's side of each benchmark. The arguments are a function's name, then its own arguments."""

import asyncio
import signal
import sys
import time
from contextlib import nullcontext
from typing import Any

import ray
import uvloop
from ray import serve

from omnistage.stages.cpus import usable_cpus

from .isolation import is_isolated
from .no_ops import echo, exchange
from .programs import answer

OPTIONS = {"max_ongoing_requests": 256, "logging_config": {"enable_access_log": False}}


def deployed(kind: type, name: str = "", **resources: Any) -> Any:
    actor = {"num_cpus": 0} | resources
    return serve.deployment(kind, name=name or kind.__name__, ray_actor_options=actor, **OPTIONS)


def hops() -> None:
    """Call two no-op deployments through handles, with no HTTP, like omnistage's Python API."""

    class Echo:
        async def __call__(self, value: int) -> Any:
            return echo(value)

    serve.start(proxy_location="Disabled")
    first, second = (
        serve.run(deployed(Echo, name).bind(), name=name, route_prefix=None) for name in "ab"
    )

    async def ask(number: int) -> Any:
        return await second.remote(await first.remote(number))

    loop = uvloop.new_event_loop()
    answer(lambda *how: loop.run_until_complete(exchange(lambda: nullcontext(ask), *how)))


def handoff(device: str) -> None:
    """Pass a tensor between two actors. This process passes on only its reference."""
    from .tensors import Giver, touch

    class Toucher:
        __call__ = staticmethod(touch)

    actor = ray.remote(num_cpus=0, num_gpus=0.5 * (device != "cpu"))
    giver, toucher = actor(Giver).remote(device), actor(Toucher).remote()

    def run(numbers: list[int]) -> tuple[list[int], float]:
        began = time.perf_counter()
        sums = [ray.get(toucher.__call__.remote(giver.__call__.remote(n), device)) for n in numbers]
        return sums, (time.perf_counter() - began) / len(numbers)

    answer(run)


def pictures(device: str, port: str, batch: str, replicas: str) -> None:
    """Serve text to image, on replicas that hold both models, or with 0 on one for each model.

    The cores are divided among the replicas. A batch runs in a thread, which leaves the event loop
    free to queue the next one.
    """
    from .models import WINDOW_S, Both, Painter, Writer

    count = int(replicas) or 2
    threads, gpus = max(1, usable_cpus() // count), (device != "cpu") / count

    def batched(kind: type) -> Any:
        class Model:
            def __init__(self) -> None:
                self._model = kind(device, threads)

            @serve.batch(max_batch_size=int(batch), batch_wait_timeout_s=WINDOW_S)  # type: ignore[untyped-decorator]
            async def __call__(self, jobs: list[Any]) -> Any:
                return await asyncio.to_thread(self._model, jobs)

        deployment = deployed(Model, kind.__name__, num_gpus=gpus)
        # One batch runs and one fills; the router holds the rest for whichever is free first.
        options = {"num_replicas": int(replicas) or 1, "max_ongoing_requests": 2 * int(batch)}
        return deployment.options(**options).bind()

    class Ingress:
        def __init__(self, *models: Any) -> None:
            self._models = models

        async def __call__(self, request: Any) -> Any:
            job = await request.json()
            for model in self._models:
                job = await model.remote(job)
            return job

    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(deployed(Ingress).bind(*map(batched, [Both] if int(replicas) else [Writer, Painter])))
    signal.pause()


if __name__ == "__main__":
    if not is_isolated():
        raise SystemExit("`python -m benchmarks.peers` runs this, in a network of its own")
    ray.init(num_cpus=usable_cpus(), include_dashboard=False, _node_ip_address="127.0.0.1")
    globals()[sys.argv[1]](*sys.argv[2:])
