"""The spool: a private folder with copies of added adapters and updated weights.

A restarted replica must be able to read them again, and a trainer goes on to overwrite or delete
its own files."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from ..transport.errors import StageError

_PREFIX = "omnistage-spool-"


class Spool:
    """A temporary folder that is created on first use, and removed by `close` or at exit."""

    @cached_property
    def root(self) -> Path:
        """The folder. Its lock shows that its owner lives, so it is locked before it is named."""
        _remove_orphans()
        unnamed = Path(tempfile.mkdtemp(prefix="omnistage-"))
        lock = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = unnamed.rename(unnamed.with_name(unnamed.name.replace("omnistage-", _PREFIX)))
        self._remove = weakref.finalize(self, _remove, root, lock, os.getpid())
        return root

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Yield a new subfolder, which stays unless the block raises."""
        try:
            with ExitStack() as undo:
                made = Path(tempfile.mkdtemp(dir=self.root))
                undo.callback(shutil.rmtree, made, ignore_errors=True)
                yield made
                undo.pop_all()
        except OSError as error:
            raise StageError(f"no copy could be kept in {tempfile.gettempdir()}: {error}") from None

    def close(self) -> None:
        if "root" in vars(self):
            self._remove()


def _remove(root: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave the folder alone.
        shutil.rmtree(root, ignore_errors=True)
        os.close(lock)


def _remove_orphans() -> None:
    """Remove the spools of processes that were killed, which nobody holds a lock on."""
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(root)
            finally:
                os.close(lock)


def forget(file: Path) -> None:
    """Delete a spooled file, and its folder if that is then empty."""
    file.unlink(missing_ok=True)
    with suppress(OSError):
        file.parent.rmdir()
