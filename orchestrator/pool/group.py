"""Makes, starts and closes the stage pools of one pipeline, or of several that share them."""

import asyncio
from collections.abc import Collection

from ...stages.options.common import StageOptions
from ..replicas.threads import ThreadShares
from .idle import IdleSleep
from .pool import PoolUser, StagePool


class PoolGroup:
    """The pools of pipelines that run on one event loop. Stages of different pipelines get the same
    pool if their processes would be the same."""

    def __init__(self) -> None:
        self._threads = ThreadShares()
        self._pools: list[StagePool] = []
        self._started: set[StagePool] = set()
        self._idlers: dict[StagePool, IdleSleep] = {}
        self._idle_group: list[IdleSleep] = []
        self._idle_tasks: dict[StagePool, asyncio.Task[None]] = {}
        self._loading = asyncio.Lock()

    def join(
        self, user: PoolUser, options: StageOptions, *, taken: Collection[StagePool]
    ) -> StagePool:
        """Return a pool for a stage. `taken` are those of its pipeline's other stages.

        A function with `calls` shares nothing, so that no calls can form a cycle across pipelines.
        """
        free = (pool for pool in self._pools if pool not in taken and not options.callees)
        pool = next((p for p in free if p.options.of_process() == options.of_process()), None)
        if pool is None:
            self._pools.append(pool := StagePool(user.stage, options, self._threads))
            self._threads.add(options)
            if options.is_ours("idle_timeout") and (seconds := options.idle_timeout):
                self._idlers[pool] = IdleSleep(pool, seconds, self._idle_group, self._loading)
        pool.users.append(user)
        return pool

    def start(self, pools: Collection[StagePool]) -> None:
        """Start the replicas of those pools that have none yet."""
        for pool in pools:
            if pool in self._started:
                continue
            self._started.add(pool)
            if idler := self._idlers.get(pool):
                self._idle_group.append(idler)
                self._idle_tasks[pool] = asyncio.create_task(idler.run())
            else:
                pool.replica_set.start()

    def leave(self, user: PoolUser, pool: StagePool) -> None:
        """Take a pipeline off a pool. The pool closes once it has no user left."""
        if user in pool.users:
            pool.users.remove(user)
        if not pool.users:
            if task := self._idle_tasks.pop(pool, None):
                self._idle_group.remove(self._idlers[pool])
                task.cancel()
            pool.replica_set.close()
