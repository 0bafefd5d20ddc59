"""Keeps every process of a stage on the weights that the stage first loaded.

A pin is a hub repository's commit, or the fingerprint of local files. A process gets the stage's
pins in `Load`, and reports its own in `Ready`."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...stages.options.common import ModelOptions, StageOptions
from ...stages.pins import hub_key
from ...stages.types.diffusion_loading import SOURCE_KEYS, LoadingOptions
from ...transport.errors import ConfigError
from .fingerprint import fingerprint

log = logging.getLogger(__name__)
_REFUSALS = (401, 403, 408, 429)  # Answers of the hub that do not rule out a cached copy.
# On a stage's thread, this has its `pins`, and in `refused`, whether the hub refused each pin that
# was checked. Each thread has its own, because inline stages share a process.
_stage = threading.local()


def adopt(pins: Mapping[str, str], *, downloaded: bool = False) -> None:
    """Start this thread's stage from the pins of an earlier process, if there was one."""
    _stage.pins, _stage.refused, _stage.downloaded = dict(pins), {}, downloaded


def from_cache() -> dict[str, Any]:
    """Return the arguments that keep a loader off the hub, if an earlier process ran it here."""
    return {"local_files_only": True} if getattr(_stage, "downloaded", False) else {}


def current() -> dict[str, str]:
    """Return the pins of this thread's stage. Outside a stage, nothing is pinned."""
    return getattr(_stage, "pins", {})


def pinned(source: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a loader's `kwargs`, with the `revision` of a hub id fixed to the stage's commit."""
    if _is_local(source):
        return dict(kwargs)
    from huggingface_hub import ResolvedRevision

    revision = kwargs.get("revision") or "main"
    if isinstance(revision, ResolvedRevision):
        return dict(kwargs)
    pins, refused, key = current(), getattr(_stage, "refused", {}), hub_key(source, revision)
    if key not in pins or key not in refused:
        pins[key], refused[key] = resolve(source, kwargs, pins.get(key))
    # While the hub refuses, each of a loader's own calls would wait out its retries, or fail.
    offline = {"local_files_only": True} if refused[key] else {}
    return {**kwargs, **offline, "revision": ResolvedRevision(pins[key], revision, source)}


def resolve(repository: str, kwargs: Mapping[str, Any], pin: str | None = None) -> tuple[str, bool]:
    """Return the commit to load, and whether the hub refuses so that only the cache has it."""
    from httpx2 import TransportError
    from huggingface_hub import errors, model_info, resolve_revision

    where: Any = {k: kwargs[k] for k in ("cache_dir", "local_files_only", "token") if k in kwargs}
    where["revision"] = kwargs.get("revision") or "main"
    try:
        if pin is None:
            return resolve_revision(repository, **where).resolved, False
        # Resolving would move the cache's ref to a commit of which it has no files.
        if not kwargs.get("local_files_only"):
            with suppress(TransportError, errors.OfflineModeIsEnabled):
                model_info(repository, revision=pin, token=kwargs.get("token"), timeout=10)
        return pin, False
    except errors.HfHubHTTPError as refusal:
        status, where["local_files_only"] = refusal.response.status_code, True
        if pin is None and status not in _REFUSALS:
            raise
        try:
            commit = pin or resolve_revision(repository, **where).resolved
        except errors.RevisionResolutionError:
            raise refusal from None
        log.warning("the hub answered %d for %s; using the cached %s", status, repository, commit)
        return commit, True


def check_local_files(options: StageOptions) -> None:
    """Pin the stage's local weights. Raise ConfigError if they differ from their earlier pins."""
    for option, source, kwargs in _sources(options):
        if _is_local(source):
            _local_pin(option, source, kwargs)


def revision_of(options: ModelOptions) -> str:
    """Return the pins of the model, `lora_path` and components from elsewhere, joined by `+`."""
    return "+".join(
        _local_pin(option, source, kwargs)
        if _is_local(source)
        else pinned(source, kwargs)["revision"].resolved
        for option, source, kwargs in _sources(options)
    )


def model_kwargs(options: ModelOptions) -> dict[str, Any]:
    """Return the arguments for the model's `from_pretrained`, before pinning."""
    return options.load_kwargs | ({"revision": options.revision} if options.revision else {})


def _local_pin(option: str, source: str, kwargs: Mapping[str, Any]) -> str:
    inner = Path(source, kwargs.get("subfolder") or "")
    found = fingerprint(inner if inner.is_dir() else Path(source))
    if current().setdefault(option, found) != found:
        raise ConfigError(
            f"{option}: the files of {source} have changed since the stage began to load them. "
            "Put them back, or restart the stage explicitly to serve the new ones"
        )
    return found


def _sources(options: StageOptions) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each option that names weights, its path or hub id, and its loader's arguments."""
    if not isinstance(options, ModelOptions):
        return
    yield "model", options.model, model_kwargs(options)
    if options.lora_path:
        yield "lora_path", options.lora_path, {}
    shared = {key: value for key, value in options.load_kwargs.items() if key != "revision"}
    if not isinstance(options, LoadingOptions):
        return
    for name, given in options.sources.items():
        if given and (given.model or "revision" in given.load_kwargs):
            kwargs = shared | given.load_kwargs | {"subfolder": given.subfolder or name}
            yield f"components.{name}", given.model or options.model, kwargs
    for option, key in SOURCE_KEYS.items():
        for index, entry in enumerate(options.addons(option)):
            yield f"{option}.{index}", entry[key], entry


def _is_local(source: str) -> bool:
    return os.path.isabs(source) or os.path.isdir(source)
