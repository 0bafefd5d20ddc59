"""Starts a replica's process, restarts it after a death, drains it, and reports its health."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable

import anyio

from ...stages.client import StageClient
from ...stages.launch.standby import Standby
from ...stages.pins import conflicts, hub_pins
from ...transport.errors import OmniError, StageDied, copy_of
from ...transport.messages import Load, Ready, Report
from ..results import Failure, Rank, ReplicaHealth
from .calls import ReplicaCalls
from .replica import Replica

log = logging.getLogger("omnistage")
RECONNECT_S = 2.0  # An attached stage that has failed is still tried this often, at no cost.
FAILING_AFTER = 20  # Health reports it when the stage's code has raised for so many in a row.


class Supervisor:
    """Moves one replica through its states, which docs/reference/failures.md lists.

    One more state is internal: a `stopping` replica has drained, and its process is ending."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.on_report: Callable[[Report], None] = replica.on_report
        self.calls = ReplicaCalls(replica)
        self._owner = replica.owner
        self._desired = replica.owner.desired
        self._token = secrets.token_hex(16)  # An attached stage recognises a reconnection by this.
        self._clients: list[StageClient] = []  # The current one, and any whose process lingers.
        self._standby = Standby()
        self._restarts = 0
        self._backoff: asyncio.TimerHandle | None = None
        self._served_since: float | None = None
        self._sets_pins = False  # The stage is to serve the local weights that this process finds.
        self._load_error: OmniError | None = None  # Why the last planned load failed.
        self._launch()

    def _launch(self, fresh: bool = False) -> None:
        replica, name = self.replica, self._owner.name
        threads = replica.thread_count = replica.options.threads or replica.threads.while_loading
        load = Load(
            stage=name,
            replica=replica.index,
            options=replica.options,
            threads=threads,
            pins=hub_pins(self._desired.pins) if self._sets_pins else self._desired.pins,
            owner=self._token,
            restarting=replica.ready is not None,
            fresh=fresh,
            identifies=self._owner.needs_identity,
        )
        client = replica.client = StageClient(load, self, self._standby)
        # A process that cannot lend shared memory cannot pass references on either.
        client.codec.keeps_references = self._owner.keeps_references and client.codec.pool.usable
        self._clients = [*(each for each in self._clients if not each.link.exited.done()), client]

    def _relaunch(self, fresh: bool = False) -> None:
        try:
            self._launch(fresh)
        except Exception as refusal:  # Such as when no memory or file descriptors are left.
            message = f"{self.replica.label} got no new process: {refusal}"
            self.on_death(StageDied(message, stage=self._owner.name))

    def _relaunch_after(self, delay: float) -> None:
        self._backoff = asyncio.get_running_loop().call_later(delay, self._relaunch)

    def on_ready(self, ready: Ready) -> None:
        self.replica.ready = ready
        if self._served_since is not None:  # Only its mode or its pipeline has changed.
            self._owner.on_ready(self.replica)
        elif not self.calls.catching_up and self._accept_pins(ready.pins):
            self.calls.catch_up(then=self._serve)

    def _accept_pins(self, pins: dict[str, str]) -> bool:
        """Kill a process that loaded other weights than the stage serves, and return False.

        That happens when the weights change while several replicas are loading."""
        if found := conflicts(self._desired.pins, pins):
            if not self._sets_pins:
                why = f"loaded other weights than the stage has been serving: {found}"
                self.replica.client.kill(why)
                return False
            self._desired.model_changes += 1
        self._desired.pins, self._sets_pins = self._desired.pins | pins, False
        return True

    def _serve(self) -> None:
        replica, lost = self.replica, self._desired.journal.lost
        assert replica.ready is not None
        self._served_since, self.calls.planned_load = time.monotonic(), False
        replica.failures_in_a_row = 0
        replica.shares_threads = (
            replica.ready.shares_threads and not replica.options.run_site.remote
        )
        warning = f"replica {replica.index} lacks the state that RPCs had set: {lost}"
        replica.warning = warning if lost else ""
        if replica.state == "failed":  # An attached stage has come back.
            replica.restart_policy.reset_strikes()
        self._enter("ready")
        self._standby.on_serving()
        self._owner.on_ready(replica)

    def on_death(self, error: OmniError) -> None:
        """Decide on a restart, and hand the requests that were lost back to the owner."""
        replica = self.replica
        lost, replica.requests = list(replica.requests.values()), {}
        # A request is the likely cause if it ran alone, outlasted its abort or had its last try.
        excused = replica.isolating or replica.load > len(lost)
        excused |= any(len(request.died_on) >= replica.options.retries for request in lost)
        served_s = time.monotonic() - self._served_since if self._served_since else 0
        self._sets_pins, replica.last_error = False, error
        self._forget_process(died=True)
        if replica.state == "failed":  # An attached stage is still out of reach.
            self._relaunch_after(RECONNECT_S)
            return
        delay = None
        if replica.state in ("draining", "stopping"):  # Whoever drains it decides what follows.
            self._enter("stopping")
        else:
            if self.calls.planned_load:
                self.calls.planned_load, self._load_error = False, error
            if replica.ready is not None:  # A first load that fails is the config's fault.
                delay = replica.restart_policy.on_death(served_s, excused=excused)
                self._plan_restart(delay, error)
            self._enter("failed" if delay is None else "restarting")
        pid = replica.client.link.pids[0]
        failure = Failure(self._owner.name, replica.index, pid, error, len(lost), delay)
        self._owner.on_death(replica, lost, failure)

    def _plan_restart(self, delay: float | None, error: OmniError) -> None:
        plan = "giving up" if delay is None else f"restarting in {delay:g} s"
        log.warning("%s: %s", plan, f"{error}\n{error.traceback}".rstrip())
        if delay is not None:
            self._restarts += 1
            self._relaunch_after(delay)
        elif self.replica.options.run_site.address and self.replica.restart_policy.budget:
            self._relaunch_after(RECONNECT_S)

    async def drain(self, limit: float | None) -> None:
        """Take no more requests, give the current ones `limit` seconds, and end the process."""
        replica, calls = self.replica, self.calls
        if replica.state == "ready":
            self._enter("draining")
            with anyio.move_on_after(limit):
                await replica.wait_until(lambda: not replica.requests)
                calls.planned_load = replica.state != "stopped"
                await replica.wait_until(lambda: not calls.unanswered)
            if replica.requests or calls.unanswered:
                replica.client.kill(f"was ended: it had not drained after {limit:g} s")
        if replica.state != "stopped":
            self.stop("stopping")
        await self.exited()

    def start_again(self, *, sets_pins: bool) -> None:
        """Start a new process after `drain`. With `sets_pins`, local weights may have changed."""
        self._sets_pins, self._load_error = sets_pins, None
        self._restarts += 1
        self.replica.restart_policy.reset_strikes()
        self._enter("restarting")
        self._relaunch(fresh=True)

    async def loaded(self) -> None:
        """Wait for the process that `scale` or `restart` started, and raise if it fails to load."""
        await self.replica.wait_until(lambda: not self.calls.planned_load)
        if self._load_error:
            raise copy_of(self._load_error)

    def stop(self, state: str = "stopped") -> None:
        """End the process. Calls wait for a replica that is only `stopping`, as it may restart."""
        if self._backoff:
            self._backoff.cancel()
        self.calls.planned_load = state == "stopping"
        self._forget_process(died=False)
        self.replica.shares_threads = False
        self.replica.client.close()
        self._enter(state)

    def _forget_process(self, *, died: bool) -> None:
        self.calls.stop_catching_up(died=died)
        self._served_since, self.replica.isolating = None, False
        self.replica.set_load(0)

    async def exited(self) -> None:
        """Wait until none of the replica's processes is left."""
        for client in self._clients:
            await client.wait_for_exit()
        await self._standby.exited()

    def _enter(self, state: str) -> None:
        if state in ("failed", "stopping", "stopped"):
            self._standby.close()
        self.replica.state = state
        self.replica.changed.set()

    def health(self) -> ReplicaHealth:
        replica, ready, pids = self.replica, self.replica.ready, self.replica.client.link.pids
        held = {rank: size for rank, (_, size) in enumerate(ready.ranks if ready else ())}
        shown = {"stopping": "draining", "ready": "asleep" if self._desired.asleep else "ready"}
        reasons = [ready.reason if ready else "", replica.warning]
        if replica.failures_in_a_row >= FAILING_AFTER:
            reasons.append(f"its last {replica.failures_in_a_row} requests all failed")
        if replica.state in ("restarting", "failed") and not self.calls.planned_load:
            reasons = [str(replica.last_error)]
        return ReplicaHealth(
            state=shown.get(replica.state, replica.state),
            pid=pids[0],
            restarts=self._restarts,
            ranks=[Rank(pid, held.get(rank, 0)) for rank, pid in enumerate(pids)],
            in_flight=len(replica.requests),
            mode=ready.mode if ready else "",
            reason="; ".join(filter(None, reasons)),
            revision=ready.revision if ready else None,
            index=replica.index,
            weight_version=self._desired.version,
            wakes_on_request=self._desired.dozing,
        )
