"""`--each NAME=FOLDER`: finds the files of a folder or a glob, and pairs those of several names."""

import glob
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from ....transport.errors import InvalidRequest
from ...logs import note
from ..disk import DiskDict
from ..input_files import InputFile, InputFiles, NotMedia, Paths, check, refused_at


class _Match(Struct):
    """A file that `--each` found."""

    name: str  # its path from the folder, or from the part of the glob that has no wildcard
    path: str  # as the user would write it
    file: InputFile

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name)[0]


class Matches:
    """The files of all `--each` flags, in the order of their paths.

    A NAME that is given again adds files. Files of different NAMEs are paired by their stems.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        self._found: dict[str, DiskDict[_Match]] = {}
        for flag in flags:
            input, _, pattern = flag.partition("=")
            with refused_at(f"--each {flag}"):
                if not input or not pattern:
                    raise ValueError("expected NAME=FOLDER, as in image=photos/")
                found = self._found.setdefault(input, DiskDict(_Match))
                for match in _search(input, pattern):
                    found[_in_natural_order(match.file.path)] = match
        self._by_stem = self._paired() if len(self._found) > 1 else {}

    def __iter__(self) -> Iterator[tuple[str, InputFiles, Paths]]:
        """Yield each row's name, and its files and their paths by input."""
        first, *others = self._found
        for match in self._found[first].values(by_key=True):
            row = {first: match}
            row |= {k: partner for k in others if (partner := self._by_stem[k].get(match.stem))}
            files: InputFiles = {input: each.file for input, each in row.items()}
            yield match.name, files, {input: each.path for input, each in row.items()}

    def _paired(self) -> dict[str, DiskDict[_Match]]:
        """Index each input's files by stem, and refuse a file that has no single partner."""
        by_stem = {input: DiskDict(_Match) for input in self._found}
        advice = "several --each are paired by file name; a CSV file can pair any files"
        for input, found in self._found.items():
            for match in found.values(by_key=True):
                if not by_stem[input].add(match.stem, match):
                    raise InvalidRequest(
                        f"--each: two `{input}` are named {match.stem!r}: {advice}"
                    )
        for found in self._found.values():
            for match in found.values(by_key=True):
                for input in (input for input in by_stem if match.stem not in by_stem[input]):
                    raise InvalidRequest(f"--each: {match.path} has no `{input}`: {advice}")
        return by_stem


def _search(input: str, pattern: str) -> Iterator[_Match]:
    """Yield the files that suit the input, and say how many others were left out."""
    found, skipped, example = 0, 0, ""
    for name, path in _paths(os.path.expanduser(pattern)):
        if file := _media(input, path):
            found += 1
            yield _Match(name, path, file)
        else:
            skipped, example = skipped + 1, min(example or path, path)
    if not found:
        problem = "no such folder, and no file matches"
        if skipped or os.path.isdir(os.path.expanduser(pattern)):
            problem = f"no picture, sound or video for `{input}`; for subfolders, use FOLDER/**"
        raise ValueError(problem)
    if skipped:
        note(f"--each {input}: skipped {skipped} of another kind, such as {example}")


def _paths(pattern: str) -> Iterator[tuple[str, str]]:
    """Yield the name and path of everything in a folder or a glob that is not hidden."""
    if os.path.isdir(pattern):
        with os.scandir(pattern) as entries:
            yield from ((each.name, each.path) for each in entries if each.name[0] != ".")
    elif os.path.isfile(pattern):
        yield os.path.basename(pattern), pattern
    else:
        root = Path(*takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))
        paths = glob.iglob(pattern, recursive=True)
        yield from ((os.path.relpath(p, root), p) for p in paths if not os.path.isdir(p))


def _media(input: str, path: str) -> InputFile | None:
    """Check the file, or return None if it is not of the kind that the input's name asks for.

    A file that is named like that kind but cannot be read is refused, so that no row is lost.
    """
    kinds = [kind for kind in ("image", "audio", "video") if kind in input]
    kinds = kinds or ["image", "audio", "video"]
    if os.path.isdir(path):
        return None
    if not path.isprintable() and re.search("[\ud800-\udfff]", path):
        raise ValueError(f"{path}: the name is not valid UTF-8")
    try:
        file = check(Path(path).absolute())
    except NotMedia:
        if (mimetypes.guess_type(path)[0] or "").partition("/")[0] in kinds:
            raise
        return None
    is_picture = not file.is_sound and not file.is_video
    suits = {"image": is_picture, "audio": file.is_sound, "video": file.is_video}
    return file if any(suits[kind] for kind in kinds) else None


def _in_natural_order(path: str) -> str:
    """Return a key that sorts frame2 before frame10, and that no other path has."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.casefold()) + f"\x01{path}"
