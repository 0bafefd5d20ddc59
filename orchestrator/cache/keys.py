"""Hashes all that decides a stage's output into the key of a cache entry."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...stages.options.common import StageOptions
from ...stages.options.lora import AT_START, scales
from ...stages.sources import file_stamps
from ...stages.types import STAGE_TYPES
from ...transport.calls import AddLora
from ...transport.codec import Codec
from ...transport.errors import InvalidRequest
from ...transport.messages import Reply, Submit
from ...transport.values.copying import parts_of
from ..pool.pool import StagePool

_MAX_PATH = 4096


class StageState(NamedTuple):
    """What a running stage contributes to one request's key."""

    replicas: list[str]  # Their identities, which cover options, code, libraries and checkpoints.
    edits: tuple[str, str]  # Marks of the last weight update or swap, and of the last RPC.
    adapters: dict[str, AddLora | None]  # Those that the request uses.


class Keys(NamedTuple):
    """The key of an output that did not depend on the seed, and that of one that did."""

    any_seed: str
    this_seed: str


def state_of(pool: StagePool, message: Submit) -> StageState | None:
    """Return the stage's present state, or None if that is not known."""
    desired, chosen = pool.desired, (message.params | message.inputs).get("lora")
    identities = {replica.ready.identity for replica in pool.replicas if replica.ready}
    if desired.journal.lost or not all(identities):
        return None
    try:
        names = scales(chosen) if chosen is not None and pool.ready.takes_lora else [AT_START]
    except InvalidRequest:  # The stage will say so.
        return None
    adapters = {name: desired.loras[name] for name in names if name in desired.loras}
    return StageState(sorted(identities), (desired.edit_mark, desired.journal.mark), adapters)


def keys_of(options: StageOptions, state: StageState, message: Submit, codec: Codec) -> Keys | None:
    """Return a request's keys, or None if it names a file whose changes cannot be seen from here.

    This reads files, so it may block."""
    inputs, params = dict(message.inputs), dict(message.params)
    seeds = [each.pop("seed", None) for each in (inputs, params)] if options.seeded else []
    texts = [*_texts([inputs, params])] if options.opens_paths else []
    out_of_sight = ("http://", "https://", *["/"] * options.run_site.remote)
    if not options.reuse and any(str(text).startswith(out_of_sight) for text in texts):
        return None
    # These flags change what a function keeps, and perhaps what a plugin's engine computes.
    flags = [message.output_wanted or not options.waits_for_caller]
    if options.type not in STAGE_TYPES:
        flags += [message.output_wanted, message.followed, message.piped]
    decisive = (
        state.replicas,
        state.edits,
        {name: added and _adapter_digest(added) for name, added in state.adapters.items()},
        sorted(inputs.items()),
        sorted(params.items()),
        file_stamps(texts),
        message.cache_salt,
        message.called and any(edge.transform for edge in options.edges.values()),
        flags,
    )
    digest = hashlib.sha256(codec.encode(Reply(0, decisive)))
    any_seed = digest.hexdigest()
    digest.update(codec.encode(Reply(0, seeds)))
    return Keys(any_seed, digest.hexdigest())


def _texts(value: Any) -> Iterator[str | PurePath]:
    """Yield the values, at any depth, that could name a file or a URL."""
    if isinstance(value, PurePath) or (isinstance(value, str) and len(value) <= _MAX_PATH):
        yield value
    elif (parts := parts_of(value)) is not None:
        for part in parts.values() if isinstance(parts, dict) else parts:
            if not isinstance(part, int | float):
                yield from _texts(part)


def _adapter_digest(added: AddLora) -> tuple[str, Any]:
    """Identify a local adapter by its files, and a hub one by the commit in its `load_kwargs`."""
    is_copy = isinstance(added.source, Path)
    return _folder_digest(added.source.parent) if is_copy else added.source, added.load_kwargs


@lru_cache(maxsize=1024)
def _folder_digest(folder: Path) -> str:
    """Hash a folder of the spool, whose files never change."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
