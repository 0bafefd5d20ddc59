"""`--resume`: finds the rows that an earlier run finished, and what has changed under them."""

from collections.abc import Mapping

from ...stages.options.common import ModelOptions, StageOptions
from ...transport.errors import ConfigError, InvalidRequest
from . import migration
from .digests import VERSION, Options, Settings
from .manifest import Manifest, Record
from .rows import Prompts, derived_seed


class EarlierRun:
    """Refuses a change only if it would have altered a row that is finished."""

    def __init__(
        self, settings: Settings, in_file: Mapping[str, Options], *, allow_changes: bool
    ) -> None:
        self._settings = settings
        self._in_file = in_file
        self._allow_changes = allow_changes
        self._recovered: dict[frozenset[tuple[str, str]], tuple[Settings, list[str]]] = {}
        self._revisions: set[tuple[str, str | None, int]] = set()  # stage, revision, version
        self._code: set[tuple[str, str]] = set()
        self.finished: dict[str, str] = {}  # each id's row digest
        self.run_seed: int | None = None

    def read(self, manifest: Manifest, seed: int | None, prompts: Prompts) -> None:
        for record in manifest:
            self.run_seed = record.run_seed
            if record.error is not None or not manifest.has_files(record):
                continue
            if changed := self._changed(record):
                self._refuse(f"the config has changed since row {record.id!r} ran", changed)
            from_run = (record.run_seed, derived_seed(record.run_seed, record.id))
            if seed not in (None, record.run_seed) and record.seed in from_run:
                raise InvalidRequest(f"--resume: that run's seed was {record.run_seed}, not {seed}")
            self.finished[record.id] = record.row_digest
            self._code.update(record.code_revisions.items())
            for name, stage in record.stages.items():
                if "revision" in stage:
                    self._revisions.add((name, stage["revision"], record.digest_version))
        for row in prompts:
            if self.finished.get(row.id, row.digest) != row.digest:
                files = " or one of its files" if row.pictures else ""
                raise InvalidRequest(f"--resume: row {row.id!r}{files} has changed since it ran")

    def check_models(
        self, stages: Mapping[str, StageOptions], revisions: Mapping[str, str | None]
    ) -> None:
        changed = set()
        for name, stored, version in self._revisions:
            now, options = revisions.get(name), stages.get(name)
            if stored != now and version == 1 and now and isinstance(options, ModelOptions):
                now = migration.earlier_revision(options, now)
            if stored != now:
                changed.add(f"{name} (it was {stored})")
        if changed:
            self._refuse("the model has changed since that run", sorted(changed))

    def changed_code(self, revisions: Mapping[str, str]) -> list[str]:
        """The stages whose code differs from that which made a finished row."""
        return sorted({name for name, stored in self._code if revisions.get(name) != stored})

    def _changed(self, record: Record) -> list[str]:
        def digests(settings: Settings) -> dict[str, str]:
            warned = bool(record.warnings)
            return settings.digests(params=record.params, ran=record.stages, warned=warned)

        stored = record.config_digests
        if record.digest_version == VERSION:
            return _differing(stored, digests(self._settings))
        if (key := frozenset(stored.items())) not in self._recovered:
            self._recovered[key] = migration.earlier_settings(stored, self._settings, self._in_file)
        earlier, unknown = self._recovered[key]
        return unknown + _differing(digests(earlier), digests(self._settings))

    def _refuse(self, problem: str, places: list[str]) -> None:
        if not self._allow_changes:
            raise ConfigError(
                f"--resume: {problem}, in {', '.join(places)}. Undo the change, choose another "
                "--out, or add --allow-changes to keep the finished rows as they are"
            )


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [key for key in {**then, **now} if then.get(key) != now.get(key)]
