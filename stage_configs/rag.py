"""The function stages of `rag`."""

import logging
import os
import re
import textwrap
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from omnistage import ConfigError, InvalidRequest, SyncOrchestrator, TextDelta

log = logging.getLogger("rag")
SAMPLE = Path(__file__).with_name("rag_notes")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
PASSAGE_CHARACTERS = 600  # About 150 tokens of English, of the 256 that the default embedder reads.
_PASSAGES_AT_ONCE = 1024


class Search:
    """Embeds a folder's passages at the start, and finds those that are nearest to a question."""

    def __init__(self, folder: str | None, embedder: dict[str, Any]) -> None:
        self._files, self._texts = read_folder(SAMPLE if folder is None else Path(str(folder)))
        self._embedder = {"type": "embedding", "inline": True} | embedder
        self._index = self._embed(self._texts, "document")
        self._checked = False

    def __call__(self, question: str, embedding: np.ndarray, count: int) -> dict[str, list[str]]:
        """Return the `count` nearest passages by cosine similarity, and the file of each."""
        _check_count(count)
        if not self._checked:
            self._check_embedder(question, embedding)
        nearest = np.argsort(-(self._index @ embedding), kind="stable")[:count]
        return {
            "texts": [self._texts[at] for at in nearest],
            "files": [self._files[at] for at in nearest],
        }

    def _embed(self, texts: list[str], prompt_name: str) -> np.ndarray:
        """Embed texts in a stage that lasts only for this call."""
        rows, settings = [], {"prompt_name": prompt_name, "normalize": True}
        with SyncOrchestrator({"stages": {"embedder": self._embedder}}) as omni:
            for at in range(0, len(texts), _PASSAGES_AT_ONCE):
                result = omni.generate({"text": texts[at : at + _PASSAGES_AT_ONCE]} | settings)
                rows.append(result["embedder"].embedding)
                if result.warnings:
                    log.warning("the embedder cut some texts, so their ends are not searched")
        return np.concatenate(rows)

    def _check_embedder(self, question: str, embedding: np.ndarray) -> None:
        """Refuse a question that another model embedded, because its neighbours would be random."""
        (own,) = self._embed([question], "query")
        if own.shape != embedding.shape or own @ embedding < 0.95 * np.linalg.norm(embedding):
            raise InvalidRequest(
                "the stage `embed` and `search.init_kwargs.embedder` embed the question "
                "differently; give both the same model and prompts"
            )
        self._checked = True


def read_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the file and the text of each passage. A file that is not text gets a warning."""
    if not (folder := folder.expanduser()).is_dir():
        raise ConfigError(f"folder: {folder.absolute()} is not a folder")
    files, texts, skipped = [], [], []
    for path in _text_files(folder):
        name = os.fsencode(path.relative_to(folder)).decode(errors="replace")
        try:
            own = passages(_read(path))
        except (OSError, ValueError) as error:
            skipped.append(f"{name} is skipped: {error}")
            log.warning("%s", skipped[-1])
        else:
            files += [name] * len(own)
            texts += own
    if not texts:
        problem = f"folder: {folder.absolute()} has no text in {', '.join(SUFFIXES)} files"
        raise ConfigError("; ".join([problem, *skipped[:3]]))
    return files, texts


def _text_files(folder: Path) -> Iterator[Path]:
    """Yield the text files at any depth, except hidden ones and those in hidden folders."""
    for parent, folders, names in os.walk(folder, onerror=lambda e: log.warning("skipped: %s", e)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it has NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    if not text.strip():
        raise ValueError("it is empty")
    return text


def passages(text: str) -> list[str]:
    """Cut a text into passages. Short paragraphs are joined, and a long one is cut at sentences."""
    found: list[str] = []
    for paragraph in re.split(r"\n\s*\n", text):
        words = " ".join(paragraph.split())
        fits = len(words) <= PASSAGE_CHARACTERS
        for part in [words] if fits else re.split(r"(?<=[.!?]) ", words):
            for piece in textwrap.wrap(part, PASSAGE_CHARACTERS):
                if found and len(found[-1]) + len(piece) < PASSAGE_CHARACTERS:
                    found[-1] += f" {piece}"
                else:
                    found.append(piece)
    return found


def best(
    texts: list[str], files: list[str], scores: list[float], count: int, margin: float
) -> list[Any]:
    """Return up to `count` passages, best first, whose scores are within `margin` of the best."""
    _check_count(count)
    if not isinstance(margin, int | float) or not margin >= 0:
        raise InvalidRequest(f"margin: expected a number of 0 or more, got {margin!r}")
    close = [at for at, score in enumerate(scores) if score >= max(scores) - margin]
    order = sorted(close, key=lambda at: -scores[at])[:count]
    return [{"file": files[at], "text": texts[at], "score": scores[at]} for at in order]


def notes(sources: list[dict[str, Any]]) -> str:
    """Join the passages for the writer, with the best one nearest to the question."""
    return "\n\n".join(source["text"] for source in reversed(sources))


def cite(pieces: Iterable[str], sources: list[dict[str, Any]]) -> Generator[TextDelta, None, str]:
    """Pass the writer's text on, and end it with the names of the files."""
    names, answer = dict.fromkeys(source["file"] for source in sources), ""
    for piece in chain(pieces, [f"\n\nSources: {', '.join(names)}"]):
        answer += piece
        yield TextDelta(piece)
    return answer


def _check_count(count: int) -> None:
    if type(count) is not int or not 1 <= count <= 256:
        raise InvalidRequest(f"count: expected an integer from 1 to 256, got {count!r}")
