"""Has Ray place a replica's workers.

A replica is a placement group with one bundle for each rank. In each bundle, an actor starts an
ordinary stage process, which connects back to the orchestrator, so no request passes through Ray.
Ray's calls wait for its head node, so they are made on threads.
"""

import asyncio
import logging
import math
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from signal import SIGKILL
from typing import Any, Self

import anyio
import ray
from msgspec import structs
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...transport.errors import ConfigError, OmniError, StageDied
from ...transport.messages import Load
from ...transport.tcp.addresses import Endpoint
from ...transport.tcp.channel import TcpChannel
from ..options.common import ModelOptions, StageOptions
from ..options.launch import KEY_VARIABLE, Resources
from .environment import NODE, VISIBLE, environment
from .launcher import ExitStatus, Launcher
from .process import ProcessLauncher, log

_KILL_S = 1.0  # How long an actor gets to report a kill. One on a lost node never does.
_cluster: dict[str, float] = {}  # The cluster's resources when the last pipeline started.
_on_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


class RayLauncher(Launcher):
    """The launcher for `launcher: ray`."""

    def __init__(self, load: Load, group: "_PlacementGroup") -> None:
        threads = load.options.threads or max(1, math.floor(group.bundle.get("CPU", 1)))
        super().__init__(structs.replace(load, threads=threads))
        self._group = group
        self._env = environment(self.options) | ({} if "GPU" in group.bundle else {VISIBLE: ""})
        self._env["OMP_NUM_THREADS"] = str(self.options.env.get("OMP_NUM_THREADS", threads))
        self._env[KEY_VARIABLE] = secrets.token_hex(32)
        self._actor: Any = None
        self._output = ""
        self._scope = anyio.CancelScope()

    @classmethod
    async def prepare(cls, stages: list[StageOptions]) -> None:
        """Join the caller's cluster, or else RAY_ADDRESS, or else the one on this machine."""

        def join() -> dict[str, float]:
            if not ray.is_initialized():  # Off the main thread, `init` leaves SIGTERM alone.
                ray.init(address, ignore_reinit_error=True, logging_level=logging.WARNING)
            return dict(ray.cluster_resources())

        address = os.environ.get("RAY_ADDRESS") or "auto"
        if address.startswith("ray://") or ray.util.client.ray.is_connected():
            raise ConfigError(
                "launcher: stages connect back, so run this on a node, not by Ray Client"
            )
        timeout_s = max(options.run_site.patience_s for options in stages)
        try:
            with anyio.fail_after(timeout_s):
                resources = await _on_thread(join)
        except (OSError, ValueError, RuntimeError) as error:
            why = str(error) or f"no answer within the connect_timeout of {timeout_s:g} s"
            raise ConfigError(
                f"launcher: no Ray cluster was found; run `ray start`, or set RAY_ADDRESS ({why})"
            ) from error
        _cluster.clear()
        _cluster.update(resources)

    @classmethod
    def for_replica(cls, load: Load) -> list[Self]:
        group = _PlacementGroup(_bundle(load), load.rank_count, load.options.run_site.patience_s)
        return [cls(structs.replace(load, rank=rank), group) for rank in range(load.rank_count)]

    def start(self) -> TcpChannel:
        address, key = str(Endpoint(ray.util.get_node_ip_address(), 0)), self._env[KEY_VARIABLE]
        channel = TcpChannel(address, key, bind=True, heartbeat_s=self.options.heartbeat_timeout)
        self.exited = asyncio.create_task(self._run(channel.address))
        return channel

    async def _run(self, address: str) -> ExitStatus:
        status: ExitStatus = 0
        try:
            with self._scope:
                group = await self._group.acquire()
                self._actor, running = await _on_thread(self._start_actor, group, address)
                status, self._output = await running
        except OmniError as error:
            status = error
        except Exception as error:
            status = StageDied(f"was lost to Ray: {error}")
        await self._group.release()
        return status

    def _start_actor(self, group: Any, address: str) -> tuple[Any, Any]:
        bundle = dict(self._group.bundle)
        actor = _ProcessActor.options(  # type: ignore[attr-defined]
            num_cpus=bundle.pop("CPU", 0),
            num_gpus=bundle.pop("GPU", 0),
            memory=bundle.pop("memory", None),
            resources=bundle,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, self.load.rank),
        ).remote()
        # The options stay here, as the actor may be unable to import their class.
        return actor, actor.run.remote(structs.replace(self.load, options=None), address, self._env)

    def kill(self, signal: int = SIGKILL) -> None:
        if self._actor is not None and not self.exited.done() and ray.is_initialized():
            self._actor.kill_process.remote(signal)
        if signal == SIGKILL:
            wait_s = 0 if self._actor is None else _KILL_S
            asyncio.get_running_loop().call_later(wait_s, self._scope.cancel)

    def last_output(self) -> str:
        return self._output


def _bundle(load: Load) -> dict[str, float]:
    """Return the resources that Ray is to reserve for each rank."""
    options: StageOptions = load.options
    wanted, uses_gpu = options.run_site.resources or Resources(), False
    if isinstance(options, ModelOptions):
        uses_gpu = options.device == "cuda" or (options.device is None and "GPU" in _cluster)
        if not uses_gpu and options.device is None and wanted.gpus is None:
            log.warning(
                "[%s] runs on the CPU, as Ray had no GPU at the start. Set `device: cuda` to wait "
                "for one, with a `connect_timeout` in which the cluster can scale up",
                load.label,
            )
    amounts = wanted.custom | {
        "CPU": (options.threads or 1) if wanted.cpus is None else wanted.cpus,
        "GPU": float(uses_gpu) if wanted.gpus is None else wanted.gpus,
        "memory": float(wanted.memory or 0),
    }
    if not any(amounts.values()):
        raise ConfigError("resources: Ray cannot place a stage that reserves nothing; set `cpus`")
    if load.rank_count > 1 and 0 < amounts["GPU"] < 1:
        raise ConfigError("resources.gpus: ranks cannot share a GPU; give each a whole number")
    return {name: amount for name, amount in amounts.items() if amount}


@dataclass
class _PlacementGroup:
    """A replica's placement group, which lasts from its first rank's start to its last's exit."""

    bundle: dict[str, float]
    size: int
    timeout_s: float
    _users: int = 0
    _created: asyncio.Future[Any] | None = None

    async def acquire(self) -> Any:
        """Return Ray's group once the cluster has room for it."""
        self._users += 1
        if self._created is None:
            create = partial(ray.util.placement_group, [self.bundle] * self.size, "PACK")
            self._created = asyncio.ensure_future(_on_thread(create))
        with anyio.move_on_after(self.timeout_s):
            group = await asyncio.shield(self._created)
            await (await _on_thread(group.ready))
            return group
        wanted = ", ".join(f"{amount:g} {name}" for name, amount in self.bundle.items())
        had = ", ".join(f"{_cluster.get(name, 0):g} {name}" for name in self.bundle)
        raise StageDied(
            f"found no room on Ray for {self.size} x ({wanted}) within its connect_timeout of "
            f"{self.timeout_s:g} s; at the start, the cluster had {had} in all"
        )

    async def release(self) -> None:
        """Remove the group after its last user, which ends its actors and their processes."""
        self._users -= 1
        if not self._users and self._created is not None:
            with anyio.move_on_after(2 * _KILL_S), suppress(Exception):  # Ray may have shut down.
                await _on_thread(ray.util.remove_placement_group, await self._created)


@ray.remote
class _ProcessActor:
    """Runs one stage process on the node that Ray picked."""

    async def run(self, load: Load, address: str, env: dict[str, str]) -> Any:
        """Return the process's return code and last output, once it has exited."""
        log.addHandler(logging.StreamHandler())  # Ray shows this where the orchestrator runs.
        log.setLevel(load.log_level)
        self._process = ProcessLauncher(load, env | {NODE: ray.util.get_node_ip_address()})
        self._process.spawn(address)
        return await self._process.exited, self._process.last_output()

    async def kill_process(self, signal: int) -> None:
        self._process.kill(signal)
