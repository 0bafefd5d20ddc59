"""Finds the user's source files behind a stage, without importing them, and notices edits."""

import ast
import importlib.util
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from typing import Any


def imports_of(path: Path, source: bytes) -> Iterator[tuple[Path | None, str]]:
    """Yield the dotted name in each import statement, with the folder of a relative one."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # The stage reports it when it loads.
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            folder = path.parents[min(level, len(path.parents)) - 1] if level else None
            for alias in node.names:
                yield folder, f"{package}.{alias.name}".strip(".")


def files_in(folder: Path, name: str) -> Iterator[Path]:
    """Yield the files that importing a dotted name from `folder` could run. They may not exist."""
    for part in name.split("."):
        yield folder / f"{part}.py"
        yield (folder := folder / part) / "__init__.py"


def module_files(name: str) -> list[Path | None]:
    """Return the source file, if any, of each part of an installed module's dotted name."""
    top, *inner = name.split(".")
    try:
        specs = [importlib.util.find_spec(top)]
    except (ValueError, ImportError):  # `__main__` has no spec.
        return [None]
    for part in inner:  # `find_spec` would import the packages on the way.
        folders = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(part, list(folders)) if folders else None)
    paths = [Path(spec.origin) if spec and spec.origin else None for spec in specs]
    return [path if path and path.is_file() else None for path in paths]


def file_stamps(values: Iterable[Any]) -> dict[str, tuple[int, int]]:
    """Return the size and mtime of each file that a value names, or that is in a named folder."""
    stamps = {}
    for value in values:
        if isinstance(value, str | PurePath):
            with suppress(OSError, ValueError):
                inner = os.listdir(value) if os.path.isdir(value) else []
                for path in filter(os.path.isfile, [value, *(PurePath(value, n) for n in inner)]):
                    stat = os.stat(path)
                    stamps[str(path)] = stat.st_size, stat.st_mtime_ns
    return dict(sorted(stamps.items()))
