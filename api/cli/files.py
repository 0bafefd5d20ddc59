"""Writes a prompt's images, arrays and bytes to files, leaving what JSON can hold."""

import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import IO, Any

import msgspec
import numpy as np
from PIL import Image

from .prompts import Row

SAVED_FILE = re.compile(r".*-[0-9a-f]{10}-[\w-]+-\d+\.(png|npy|bin)")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Saver:
    def __init__(self, folder: Path, row: Row) -> None:
        self._folder = folder
        # The hash keeps names apart; the words are only there to be recognised.
        words = row.id if row.named else str(row.inputs.get("prompt", ""))[:200]
        slug = "-".join(re.findall(r"[a-z0-9]+", words.lower()))[:40].strip("-") or "row"
        self._stem = f"{slug}-{hashlib.sha256(row.id.encode()).hexdigest()[:10]}"
        self._counts: dict[str, int] = {}
        self.files: list[str] = []

    def store(self, value: Any, stage: str) -> Any:
        """`value` as plain data, with a file's name in place of each thing that was saved."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, Image.Image) and value.mode not in _PNG_MODES:
            value = np.asarray(value) if value.mode in ("I", "F") else value.convert("RGB")
        if isinstance(value, Image.Image):
            return self._write(stage, "png", lambda file: value.save(file, "PNG"))
        if isinstance(value, np.ndarray):
            return self._write(stage, "npy", lambda file: np.save(file, value))
        if isinstance(value, bytes):
            return self._write(stage, "bin", lambda file: file.write(value))
        if isinstance(value, msgspec.Struct):
            value = msgspec.structs.asdict(value)
        if isinstance(value, dict):
            return {str(key): self.store(item, stage) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.store(item, stage) for item in value]
        return bytes(value).decode(errors="replace") if isinstance(value, PurePath) else value

    def _write(self, stage: str, suffix: str, write: Callable[[IO[bytes]], object]) -> str:
        number = self._counts[stage] = self._counts.get(stage, -1) + 1
        name = f"{self._stem}-{stage}-{number}.{suffix}"
        partial = self._folder / f".{name}.partial"  # a kill never leaves half a picture
        try:
            with partial.open("wb") as file:
                write(file)
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)
        self.files.append(name)
        return name
