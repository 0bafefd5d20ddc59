"""`--resume`: finds the rows that an earlier run finished, and what has changed since."""

from collections.abc import Iterable, Mapping
from functools import cache, partial

from ...stages.options.common import ModelOptions, StageOptions
from ...transport.errors import ConfigError, InvalidRequest
from .digests import VERSION, Options, Settings
from .disk import DiskDict
from .manifest import Manifest, Record
from .migration import earlier_revision, earlier_settings
from .rows import Row, derived_seed


class EarlierRun:
    """What the manifest says about the finished rows.

    A change is refused only if it would have altered a finished row, so that a user can fix what
    made the other rows fail. `in_file` holds the stages' options before `--set` is applied.
    """

    def __init__(self, now: Settings, in_file: Mapping[str, Options], allow_changes: bool) -> None:
        self._now = now
        self._allow_changes = allow_changes
        # The search is slow, and most rows of a manifest have the same digests.
        self._recover_settings = cache(partial(earlier_settings, now, in_file))
        self._revisions: set[tuple[str, str | None, int]] = set()  # stage, revision, digest version
        self._code: set[tuple[str, str]] = set()  # stage, code revision
        self.finished = DiskDict(str)  # the row digest of each id
        self.run_seed: int | None = None

    def read(self, manifest: Manifest, seed: int | None) -> None:
        """Collect the finished rows, and refuse a changed config or `--seed`."""
        for _, record in manifest.lines():
            self.run_seed = record.run_seed
            if record.error is not None or not manifest.has_files(record):
                continue
            changes = self._changes(record)
            self._refuse(f"the config has changed since row {record.id!r} ran", changes)
            was = record.run_seed
            if seed not in (None, was) and record.seed in (was, derived_seed(was, record.id)):
                raise InvalidRequest(f"--resume: that run's seed was {was}, not {seed}")
            self.finished[record.id] = record.row_digest
            self._code.update(record.code_revisions.items())
            self._revisions.update((*each, record.digest_version) for each in record.called.items())
            for name, stage in record.stages.items():
                if "revision" in stage:
                    self._revisions.add((name, stage["revision"], record.digest_version))

    def count_finished(self, rows: Iterable[Row]) -> int:
        """Return how many of the rows are finished, and refuse one that has changed since."""
        count = 0
        for row in rows if self.finished else ():
            if (stored := self.finished.get(row.id)) not in (None, row.digest):
                files = " or one of its files" if row.files else ""
                raise InvalidRequest(f"--resume: row {row.id!r}{files} has changed since it ran")
            count += stored is not None
        return count

    def check_models(
        self, stages: Mapping[str, StageOptions], revisions: Mapping[str, str | None]
    ) -> None:
        """Refuse a changed model. The `revisions` are known only once the stages have loaded."""
        changed = set()
        for name, stored, version in self._revisions:
            now, options = revisions.get(name), stages.get(name)
            if stored != now and version == 1 and now and isinstance(options, ModelOptions):
                now = earlier_revision(options, now)
            if stored != now:
                changed.add(f"{name} (it was {stored})")
        self._refuse("the model has changed since that run", sorted(changed))

    def changed_code(self, revisions: Mapping[str, str]) -> list[str]:
        """Return the stages whose code differs from the code that made a finished row."""
        return sorted({name for name, stored in self._code if revisions.get(name) != stored})

    def _changes(self, record: Record) -> list[str]:
        """Return the keys of the config whose change would have altered this row."""
        row = record.params, {*record.stages, *record.called}, bool(record.warnings)
        then, now, unverified = record.config_digests, self._now.digests(*row), list[str]()
        if record.digest_version != VERSION:
            settings, unverified = self._recover_settings(tuple(then.items()))
            then = settings.digests(*row)
        return unverified + [key for key in then | now if then.get(key) != now.get(key)]

    def _refuse(self, problem: str, changes: list[str]) -> None:
        """Raise if there are `changes`, unless the user has allowed them."""
        if changes and not self._allow_changes:
            raise ConfigError(
                f"--resume: {problem}, in {', '.join(changes)}. Undo the change, choose another "
                "--out, or add --allow-changes to keep the finished rows as they are"
            )
