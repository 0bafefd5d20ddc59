"""Identifies the version of the user's code that each stage runs, without importing that code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ...orchestrator.results import ReplicaHealth
from ...stages.options.common import StageOptions
from ...stages.options.edges import code_in
from ...stages.sources import files_in, imports_of, module_files


class CodeRevisions:
    """Keeps, in `current`, a hash of the source files of each stage that runs the user's code."""

    def __init__(self, stages: Mapping[str, StageOptions]) -> None:
        self._calls = {name: calls for name, own in stages.items() if (calls := _calls(own))}
        self._restarted: dict[str, list[tuple[int, str]]] = {name: [] for name in self._calls}
        self.current = {name: _revision(calls) for name, calls in self._calls.items()}

    def follow_restarts(self, health: Mapping[str, list[ReplicaHealth]]) -> None:
        """Hash the files of each stage that has restarted since the last call.

        A replica that restarts imports its files again. After an edit, either version may have
        served a row, so both are named.
        """
        for name, calls in self._calls.items():
            restarted = [(each.restarts, each.state) for each in health[name] if each.restarts]
            if restarted != self._restarted[name]:
                self._restarted[name] = restarted
                versions = [*self.current[name].split(","), _revision(calls)]
                self.current = self.current | {name: ",".join(dict.fromkeys(versions))}


def _calls(options: StageOptions) -> list[str]:
    """Return the stage's references to code, each as `./file.py:name` or `package.module:name`."""
    named = code_in(options.conditions.values(), options.edges.values())
    if not options.run_site.address:  # otherwise the rest is on another machine
        named += [getattr(options, name) for name in ("worker_extension", *options.code_options)]
    return [call for call in named if isinstance(call, str) and ":" in call]


def _revision(calls: list[str]) -> str:
    """Hash the files that `calls` name, and the modules that a script imports from its folder."""
    sources: dict[Path, bytes] = {}
    for call in calls:
        source = call.rpartition(":")[0]
        waiting = [Path(source)] if source.endswith(".py") else []
        if not waiting and (path := module_files(source)[-1]):
            sources[path] = path.read_bytes()
        for path in waiting:
            if path not in sources and path.is_file():
                sources[path] = path.read_bytes()
                for relative, name in imports_of(path, sources[path]):
                    waiting += files_in(relative or Path(source).parent, name)
    hashes = sorted(hashlib.sha256(source).digest() for source in sources.values())
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
