"""Has Ray place a replica: a placement group with a bundle for each rank, and in each an actor that
starts an ordinary stage process. That connects back, so no request passes through Ray.

Ray's calls wait for its head node, so they are made on threads."""

import asyncio
import logging
import math
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...transport.errors import ConfigError, OmniError, StageDied
from ...transport.tcp.addresses import Endpoint
from ...transport.tcp.channel import TcpChannel
from ..options.common import ModelOptions, StageOptions
from ..options.sites import KEY_VARIABLE, Resources
from .environment import NODE, VISIBLE, environment
from .launcher import Ending, Launcher
from .process import StageProcess, log

_KILL_S = 1.0  # for an actor to report a kill; one on a lost node never does
_cluster: dict[str, float] = {}  # its resources, when the last pipeline started
_on_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


async def connect(patience_s: float) -> None:
    """To the cluster that the caller has joined, or RAY_ADDRESS, or the one on this machine."""

    def join() -> dict[str, float]:
        if not ray.is_initialized():  # off the main thread, it leaves SIGTERM's handler alone
            ray.init(address, ignore_reinit_error=True, logging_level=logging.WARNING)
        return dict(ray.cluster_resources())

    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address.startswith("ray://") or ray.util.client.ray.is_connected():
        raise ConfigError("launcher: stages connect back, so run this on a node, not by Ray Client")
    try:
        with anyio.fail_after(patience_s):
            found = await _on_thread(join)
    except (OSError, ValueError, RuntimeError) as error:
        why = str(error) or f"no answer within the connect_timeout of {patience_s:g} s"
        raise ConfigError(
            f"launcher: no Ray cluster was found; run `ray start`, or set RAY_ADDRESS ({why})"
        ) from error
    _cluster.clear()
    _cluster.update(found)


def place(titles: list[str], options: StageOptions) -> tuple[list["RayRank"], int]:
    """The ranks' launchers, and the threads of each."""
    wanted, gpus = options.run_site.resources or Resources(), 0.0
    if isinstance(options, ModelOptions):
        gpus = options.device == "cuda" or (options.device is None and "GPU" in _cluster)
        if not gpus and options.device is None and wanted.gpus is None:
            log.warning(
                "[%s] runs on the CPU, as Ray had no GPU at the start. Set `device: cuda` to wait "
                "for one, with a `connect_timeout` in which the cluster can scale up",
                titles[0],
            )
    bundle = wanted.custom | {
        "CPU": (options.threads or 1) if wanted.cpus is None else wanted.cpus,
        "GPU": float(gpus) if wanted.gpus is None else wanted.gpus,
        "memory": float(wanted.memory or 0),
    }
    bundle = {name: amount for name, amount in bundle.items() if amount}
    if not bundle:
        raise ConfigError("resources: Ray places nothing that reserves nothing")
    if len(titles) > 1 and 0 < bundle.get("GPU", 0) < 1:
        raise ConfigError("resources.gpus: ranks cannot share a GPU")
    threads = options.threads or max(1, math.floor(bundle.get("CPU", 1)))
    env = environment(options) | ({} if "GPU" in bundle else {VISIBLE: ""})
    env["OMP_NUM_THREADS"] = str(options.env.get("OMP_NUM_THREADS", threads))
    group = _Group(bundle, len(titles), options.run_site.patience_s)
    return [RayRank(title, env, group, rank) for rank, title in enumerate(titles)], threads


class _Group:
    def __init__(self, bundle: dict[str, float], size: int, patience_s: float) -> None:
        self.bundle = bundle
        self._size, self._patience_s = size, patience_s
        self._users = 0
        self._made: asyncio.Future[Any] | None = None

    async def enter(self) -> Any:
        self._users += 1
        if self._made is None:
            make = partial(ray.util.placement_group, [self.bundle] * self._size, "PACK")
            self._made = asyncio.ensure_future(_on_thread(make))
        with anyio.move_on_after(self._patience_s):
            group = await asyncio.shield(self._made)
            await (await _on_thread(group.ready))
            return group
        wanted = ", ".join(f"{amount:g} {name}" for name, amount in self.bundle.items())
        had = ", ".join(f"{_cluster.get(name, 0):g} {name}" for name in self.bundle)
        raise StageDied(
            f"found no room on Ray for {self._size} x ({wanted}) within its connect_timeout of "
            f"{self._patience_s:g} s; at the start, the cluster had {had} in all"
        )

    async def leave(self) -> None:
        """Removing the group ends its actors, and their processes with them."""
        self._users -= 1
        if not self._users and self._made is not None:
            with anyio.move_on_after(2 * _KILL_S), suppress(Exception):  # Ray may have shut down
                await _on_thread(ray.util.remove_placement_group, await self._made)


class RayRank(Launcher):
    def __init__(self, label: str, env: dict[str, str], group: _Group, rank: int) -> None:
        self._label, self._group, self._rank = label, group, rank
        self._env = env | {KEY_VARIABLE: secrets.token_hex(32)}
        self._actor: Any = None
        self._output = ""
        self._scope = anyio.CancelScope()

    def channel(self, heartbeat_s: float) -> TcpChannel:
        address, key = str(Endpoint(ray.util.get_node_ip_address(), 0)), self._env[KEY_VARIABLE]
        channel = TcpChannel(address, key, bind=True, heartbeat_s=heartbeat_s)
        self._address = channel.address
        return channel

    def start(self, on_exit: Callable[[Ending], None]) -> int:
        self._task = asyncio.create_task(self._keep(on_exit))
        return 0

    async def _keep(self, on_exit: Callable[[Ending], None]) -> None:
        ending: Ending = 0
        try:
            with self._scope:
                self._actor, exit = await _on_thread(self._begin, await self._group.enter())
                ending, self._output = await exit
        except OmniError as error:
            ending = error
        except Exception as error:
            ending = StageDied(f"was lost to Ray: {error}")
        await self._group.leave()
        on_exit(ending)

    def _begin(self, group: Any) -> tuple[Any, Any]:
        bundle = dict(self._group.bundle)
        actor = _Keeper.options(  # type: ignore[attr-defined]
            num_cpus=bundle.pop("CPU", 0),
            num_gpus=bundle.pop("GPU", 0),
            memory=bundle.pop("memory", None),
            resources=bundle,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, self._rank),
        ).remote()
        return actor, actor.run.remote(
            self._label, self._address, self._env, log.getEffectiveLevel()
        )

    def terminate(self) -> None:
        self._signal("terminate")

    def kill(self) -> None:
        self._signal("kill")
        wait_s = 0 if self._actor is None else _KILL_S
        asyncio.get_running_loop().call_later(wait_s, self._scope.cancel)

    def _signal(self, how: str) -> None:
        if self._actor is not None and not self._task.done() and ray.is_initialized():
            self._actor.signal.remote(how)

    def last_output(self) -> str:
        return self._output


@ray.remote
class _Keeper:
    _process: StageProcess

    async def run(
        self, label: str, address: str, env: dict[str, str], level: int
    ) -> tuple[int, str]:
        log.addHandler(logging.StreamHandler())  # Ray shows it where the orchestrator runs
        log.setLevel(level)
        process = self._process = StageProcess(label, env | {NODE: ray.util.get_node_ip_address()})
        process.address = address
        exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        process.start(exited.set_result)
        return await exited, process.last_output()

    async def signal(self, how: str) -> None:
        getattr(self._process, how)()
