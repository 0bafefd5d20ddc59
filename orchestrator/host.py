"""`omnistage stage`: runs one replica by itself, for an orchestrator to attach to over TCP."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import anyio
from msgspec import msgpack, structs

from ..stages.client import GONE_S
from ..stages.cpus import usable_cpus
from ..stages.launch.standby import Standby
from ..stages.launch.start import launch
from ..stages.options.common import StageOptions, size_in_bytes
from ..stages.options.launch import Site
from ..stages.pins import conflicts, hub_pins
from ..transport.calls import Call, ListLoras, PublicControl
from ..transport.codec import EncodeError
from ..transport.errors import ConfigError, OmniError, StageDied
from ..transport.messages import (
    Abort,
    Died,
    Done,
    Downloading,
    Dropped,
    Failed,
    Fault,
    Hello,
    Load,
    Message,
    Ready,
    Reply,
    Shutdown,
    Submit,
)
from ..transport.tcp.listener import Listener
from .replicas.restarts import RestartPolicy

log = logging.getLogger("omnistage")
LET_GO_S = 30.0  # For a departed peer's requests to end. After that, the process is replaced.
# These options tell the orchestrator what to do, so its config may differ from the host's in them.
_ORCHESTRATOR_OPTIONS = {
    *Site.__struct_fields__,
    *("inputs", "when", "unless", "defaults", "optional", "replicas", "retries", "speculative"),
    *("idle_timeout", "reuse"),
    *("init_timeout", "stall_timeout", "heartbeat_timeout", "max_restarts", "restart_backoff"),
}


class Host:
    """Keeps a stage's process alive, and relays messages between it and one peer at a time.

    Each peer finds a stage with no requests, in the state that the config describes. A process that
    calls have changed is replaced once its peer has gone. `written` has the options as the config
    gives them, to compare with a peer's; `options` has them resolved."""

    def __init__(
        self, name: str, replica: int, written: StageOptions, options: StageOptions
    ) -> None:
        self._name, self._replica = name, replica
        self._written, self._options = written.of_replica(replica), options.of_replica(replica)
        self._loop = asyncio.get_running_loop()
        self._policy = RestartPolicy(options.max_restarts, options.restart_backoff)
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._standby = Standby()
        self._exited = asyncio.Event()
        self._exited.set()
        self._timer: asyncio.Handle = self._loop.call_soon(lambda: None)
        self._delay = 0.0  # From the process's exit to the next one's start.
        self._ready: Ready | None = None
        self._ready_at: float | None = None  # None until a first process has loaded.
        self._downloading = False
        self._pins: dict[str, str] = {}
        self._used = False  # A peer has been served by this process.
        self._changed = False  # A call has altered this process's state.
        # The unanswered requests and calls, each with the `defaults` that were added to it here.
        self._open: dict[int, dict[str, Any]] = {}
        self._peer: bytes | None = None
        self._owner = ""
        self._serving = False  # The peer has been sent `Ready`.

    async def run(self, address: str, key: str) -> None:
        """Serve until `stop`. Raise if the stage cannot load, or keeps dying."""
        heartbeat_s = self._options.heartbeat_timeout
        self._listener = Listener(
            address,
            key,
            heartbeat_s,
            on_greeted=self._on_connect,
            on_message=self._on_peer_message,
            on_lost=self._detach,
        )
        self._listener.codec.keeps_references, self._listener.codec.max_bytes = True, 2**63
        try:
            log.info("stage %r listens at %s", self._name, self._listener.address)
            self._start()
            await self._ended
        finally:
            self.stop()
            self._tell_death(Fault("StageDied", "it was stopped on its machine"))
            self._listener.close()
            self._timer.cancel()
            self._standby.close()
            if not self._exited.is_set():
                self._link.close()
            with anyio.move_on_after(GONE_S, shield=True):
                await self._exited.wait()
                await self._standby.exited()

    def stop(self, error: OmniError | None = None) -> None:
        if not self._ended.done():
            self._ended.set_exception(error) if error else self._ended.set_result(None)

    # The process.

    def _start(self) -> None:
        name, threads = self._name, usable_cpus()
        load = Load(name, self._replica, self._options, threads, pins=self._pins, identifies=True)
        self._link = launch(load, self.on_message, self.on_death, self._standby)
        self._link.exited.add_done_callback(self.on_exit)
        self._link.codec.keeps_references = self._link.codec.pool.usable
        self._exited.clear()

    def _start_again(self) -> None:
        try:
            self._start()
        except OSError as error:
            self.stop(StageDied(f"stage {self._name!r} got no new process: {error}"))

    def _replace(self, why: str) -> None:
        log.info("starting a new process: %s", why)
        self._reset(0)
        self._standby.close()  # The next process may have to download other weights.
        self._link.close()

    def _reset(self, delay: float) -> None:
        """Forget the current process. The next starts `delay` seconds after its exit."""
        self._timer.cancel()
        self._ready, self._delay = None, delay
        self._used = self._changed = self._downloading = False
        self._open.clear()

    def on_message(self, message: Message) -> None:
        match message:
            case Ready():
                if self._ready is None:
                    self._ready_at = time.monotonic()
                    self._standby.on_serving()
                    log.info("stage %r is ready", self._name)
                # The peer does not see the defaults that are added here, but its cache must.
                whole = ascii((message.identity, self._options.defaults)).encode()
                message = structs.replace(message, identity=hashlib.sha256(whole).hexdigest())
                self._ready, self._pins = message, message.pins
            case Downloading(active):
                self._downloading = active
            case Done(id) | Failed(id) | Dropped(id) | Reply(id):
                if (added := self._open.pop(id, None)) and isinstance(message, Done):
                    message = structs.replace(message, params=added | message.params)
                self._policy.reset_strikes()
                self._changed |= isinstance(message, Reply | Failed) and message.changed
        if self._peer is not None and (self._serving or isinstance(message, Downloading)):
            self._listener.send(self._peer, message)
        elif self._changed:  # By a call that outlasted its peer.
            self._replace("calls had changed the last one")
        else:
            self._offer()

    def on_death(self, error: OmniError) -> None:
        kind: Any = "ConfigError" if isinstance(error, ConfigError) else "StageDied"
        self._tell_death(Fault(kind, f"on its machine, {error}", error.traceback))
        delay = None
        if self._ready_at is not None:
            served_s = time.monotonic() - self._ready_at if self._ready else 0
            delay = self._policy.on_death(served_s, excused=bool(self._open))
        if delay is None:
            self.stop(error)
        else:
            log.warning("restarting in %g s: %s", delay, f"{error}\n{error.traceback}".rstrip())
            self._reset(delay)

    def on_exit(self, _: object) -> None:
        self._exited.set()
        if not self._ended.done():
            self._timer = self._loop.call_later(self._delay, self._start_again)

    # The peer.

    def _on_connect(self, peer: bytes) -> None:
        self._listener.send(peer, Hello(0, time.time(), time.perf_counter()))

    def _on_peer_message(self, peer: bytes, message: Message) -> None:
        if isinstance(message, Load):
            self._attach(peer, message)
        elif isinstance(message, Shutdown):
            self._detach(peer)
        elif peer == self._peer and self._serving:
            self._forward(peer, message)

    def _forward(self, peer: bytes, message: Message) -> None:
        """Pass the peer's message to the process, adding this config's `defaults` to a request."""
        added = {}
        if isinstance(message, Submit) and (defaults := self._options.defaults):
            given = {*message.inputs, *message.params, message.inlet}
            added = {name: value for name, value in defaults.items() if name not in given}
            message = structs.replace(message, params=added | message.params)
        try:
            self._link.send(message)
        except EncodeError as error:  # The message is over this machine's `max_payload`.
            if isinstance(message, Submit | Call):
                self._listener.send(peer, Failed(message.id, Fault("InvalidRequest", str(error))))
            else:
                self._link.kill(f"was ended: {error}")
            return
        if isinstance(message, Submit | Call):
            self._open[message.id] = added
        if isinstance(message, Call) and self._ready:
            alters = isinstance(message, PublicControl) and not isinstance(message, ListLoras)
            self._changed |= alters or bool(self._ready.methods.get(message.method))

    def _attach(self, peer: bytes, load: Load) -> None:
        """Accept a peer, unless its config disagrees or another peer is attached."""
        refusal = next(_differences(load.options, self._written), None)
        if load.stage != self._name:
            refusal = f"its address is that of the stage {self._name!r}"
        elif self._peer is not None and load.owner != self._owner:
            refusal = "another orchestrator or replica is attached to it"
        if refusal:
            log.warning("refused a peer: %s", refusal)
            self._listener.send(peer, Died(Fault("ConfigError", refusal)))
            return
        if self._peer is not None:  # The peer has noticed the broken connection before we have.
            self._detach(self._peer)
        log.info("an orchestrator has attached")
        self._peer, self._owner = peer, load.owner
        other_commits = conflicts(hub_pins(load.pins), self._pins)
        self._pins = (hub_pins(self._pins) if load.fresh else self._pins) | hub_pins(load.pins)
        if other_commits or (load.fresh and self._used):
            self._replace(other_commits or "the orchestrator asks for one")
        if self._downloading:
            self._listener.send(peer, Downloading(True))
        self._offer()

    def _offer(self) -> None:
        """Send `Ready` once the last peer's requests have ended, as this one may reuse ids."""
        if self._ready and not self._open:
            self._timer.cancel()
            if self._peer is not None and not self._serving:
                self._serving = self._used = True
                self._listener.send(self._peer, self._ready)

    def _detach(self, peer: bytes) -> None:
        """Abort a departed peer's requests, or replace the process if the peer changed it."""
        if peer != self._peer:
            return
        log.info("the orchestrator has gone")
        self._peer, served, self._serving = None, self._serving, False
        if self._changed:
            self._replace("calls had changed the last one")
        elif served and self._open:
            for id in self._open:
                self._link.send(Abort(id))
            self._timer = self._loop.call_later(LET_GO_S, self._replace, "a request is stuck")

    def _tell_death(self, fault: Fault) -> None:
        if self._peer is not None:
            self._listener.send(self._peer, Died(fault))
        self._peer, self._serving = None, False


def _differences(theirs: dict[str, Any], written: StageOptions) -> Iterator[str]:
    """Describe each option that the orchestrator's config sets, and that would be ignored here."""

    def plain(value: Any) -> Any:
        return msgpack.decode(msgpack.encode(value, enc_hook=str))

    if theirs.get("type") != written.type:
        yield f"type: it is {written.type!r} on its machine"
    for field in structs.fields(written):
        make = field.default_factory
        unset = "" if field.required else make() if callable(make) else field.default
        given = plain(theirs.get(field.encode_name, unset))
        if field.name not in _ORCHESTRATOR_OPTIONS and given != plain(unset):
            ours = getattr(written, field.name)
            if field.name == "max_payload":
                ours = size_in_bytes(field.name, ours)
            if given != plain(ours):
                yield f"{field.name}: differs from the config on its machine, which is what counts"
    edges = (theirs.get("inputs") or {}).items()
    wanted = {name: edge.get("transform") for name, edge in edges if isinstance(edge, dict)}
    for name in {*wanted, *written.edges}:
        applied = written.edges[name].transform if name in written.edges else None
        if wanted.get(name) != applied:
            yield f"inputs.{name}.transform: runs on the stage's machine, so must be the same there"
