"""Names the folder for what a stage has compiled or measured, and can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder, which may not exist yet. Raise RuntimeError if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omnistage")
