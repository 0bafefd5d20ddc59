"""Hashes all that a loaded stage's outputs depend on, for the keys of the result cache.

That is its options and the files that they name, its checkpoints, the user's code with the modules
that it imports, and the installed libraries."""

import hashlib
import inspect
import os
import pickletools
import re
import secrets
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ...stages import pickles
from ...stages.options.common import ModelOptions, StageOptions
from ...stages.options.launch import Site
from ...stages.sources import file_stamps, files_in, imports_of, module_files
from ..nested import leaves
from . import pins

# These options decide where and when a request runs, but not what it returns.
_SCHEDULING = {
    *("replicas", "per_replica", "devices", "device", "threads", "inline", "max_batch_size"),
    *("init_timeout", "step_timeout", "stall_timeout", "heartbeat_timeout", "idle_timeout"),
    *("retries", "max_restarts", "restart_backoff", "max_payload", "standby"),
}
# These are hashed whole if they run from a checkout, where their installed record says nothing.
_OUR_FOLDERS = ("workers", "stages", "transport", "stage_configs")
_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)*")
_LIBRARIES = ("diffusers", "transformers", "sentence_transformers")


def identity_once_loaded(options: StageOptions) -> Callable[[Any], str]:
    """Note that a stage begins to load. Return the function that hashes it, given its engine."""
    began, modules = time.time(), filter(inspect.ismodule, list(sys.modules.values()))
    # An inline stage does not read the files of this process's modules again.
    imported = {str(vars(module).get("__file__")) for module in modules}
    return partial(_identity, options, began, imported)


def _identity(options: StageOptions, began: float, imported: set[str], engine: Any) -> str:
    """Return the hash for a stage that `began` to load then, when it had `imported` those files.

    If a file has changed since it may have been read, the hash is one that no other stage has."""
    ignored = _SCHEDULING.union(filter(options.is_ours, Site.__struct_fields__))
    own = {k: v for k, v in options.of_process().items() if k not in ignored}
    own = msgspec.to_builtins(own, enc_hook=repr, builtin_types=[bytes])
    pinned = {"model", "lora_path"} if isinstance(options, ModelOptions) else set()
    stamps = file_stamps(filter(_is_path, leaves([own[k] for k in own if k not in pinned], str)))
    named = [*_named_code([*leaves(own, str), options.engine_source()])]
    sources = _sources(options, named)
    started = psutil.Process().create_time()
    for path in (*map(str, sources), *stamps):
        if os.stat(path).st_mtime > (started if path in imported and path not in named else began):
            return secrets.token_hex(32)
    code = sorted(hashlib.sha256(source).hexdigest() for source in sources.values())
    parts = own, stamps, code, sorted(pins.current().items()), _device(engine), _libraries()
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _is_path(text: str) -> bool:
    """A bare word, such as `cpu`, is no path even if a folder has that name."""
    return os.sep in text or os.path.isfile(text)


def _named_code(texts: list[str]) -> Iterator[str]:
    """Yield the files and modules that any `source:name` among these texts may lead to.

    A pickle holds a function's own code, but only the names of the modules that it uses."""
    for source, _, name in (text.rpartition(":") for text in texts):
        if pickles.SOURCE.fullmatch(source):
            values = (value for _, value, _ in pickletools.genops(pickles.data_of(source)))
            yield from filter(_DOTTED.fullmatch, {each for each in values if type(each) is str})
        elif _DOTTED.fullmatch(name) and (source.endswith(".py") or _DOTTED.fullmatch(source)):
            yield source


def _sources(options: StageOptions, named: list[str]) -> dict[Path, bytes]:
    """Read the user's files that these files or modules are, and all that they import."""
    waiting = [Path(name) for name in named if name.endswith(".py") and os.path.isabs(name)]
    folders = {path.parent for path in waiting}
    waiting += [path for name in named if not name.endswith(".py") for path in _user_files(name)]
    waiting.append(Path(inspect.getfile(type(options))))
    if isinstance(options, ModelOptions) and os.path.isabs(options.model):
        waiting += Path(options.model).glob("*.py")  # For `trust_remote_code`.
    packages, sources = _package_folders(), dict[Path, bytes]()
    for path in waiting:  # The list grows meanwhile.
        if path in sources or not path.is_file() or any(map(path.is_relative_to, packages)):
            continue
        sources[path] = path.read_bytes()
        for relative, name in imports_of(path, sources[path]):
            waiting += [] if relative else _user_files(name)
            for folder in [relative] if relative else folders:
                waiting += files_in(folder, name)
    return sources


def _user_files(module: str) -> list[Path]:
    if module.partition(".")[0] in ("__main__", "omnistage", *_LIBRARIES):
        return []
    return [path for path in module_files(module) if path and not _is_installed(path)]


def _is_installed(path: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


def _package_folders() -> list[Path]:
    found = (module_files(name)[-1] for name in _LIBRARIES)
    ours = (Path(__file__).resolve().parents[2] / name for name in _OUR_FOLDERS)
    return [*ours, *(path.parent for path in found if path)]


def _libraries() -> str:
    digest = hashlib.sha256(sys.version.encode())
    records = {each.read_text("RECORD") or str(each.version) for each in distributions()}
    for record in sorted(records):
        digest.update(record.encode())
    for path in _checkout_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _checkout_files() -> Iterator[Path]:
    for folder in _package_folders():
        if not _is_installed(folder):
            yield from sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".c"))


def _device(engine: Any) -> str:
    """Name the kind of device, since each rounds in its own way."""
    device = getattr(engine, "device", None)
    kind = str(getattr(device, "type", ""))
    return sys.modules["torch"].cuda.get_device_name(device) if kind == "cuda" else kind
