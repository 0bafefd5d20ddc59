"""Runs the rows that are not finished yet, and saves each one as it ends."""

import secrets
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import msgspec

from ...orchestrator.config.arguments import checked_seed, wanted_outputs
from ...orchestrator.config.loading import Source
from ...orchestrator.orchestrator import Orchestrator
from ...orchestrator.results import Result, StageDone
from ...orchestrator.saving import Saver, file_stem, summary_of
from ...stages.options.common import ModelOptions
from ...transport.errors import Aborted, InvalidRequest, OmniError, StageError
from ..logs import note
from ..overrides import overridden
from . import input_files
from .code import CodeRevisions
from .digests import VERSION, Settings
from .display import Display
from .manifest import Manifest, Record
from .resume import EarlierRun
from .rows import Row, derived_seed, read_rows


class Batch:
    """One `omnistage run` command. `in_file` is the config before `--set` is applied."""

    def __init__(self, in_file: Source, args: Namespace) -> None:
        source = overridden(in_file, args.set)
        self._args = args
        self._omni = Orchestrator(source, handle_signals=True)
        if args.allow_changes and not args.resume:
            raise InvalidRequest("--allow-changes has no effect without --resume")
        if args.resume and args.out is None:
            raise InvalidRequest("--resume needs --out, with the folder of the run to continue")
        self._given_seed = None if args.seed is None else checked_seed(args.seed)
        self._config = config = self._omni.config
        wanted = wanted_outputs(config, args.want) if args.want else None
        needed = config.graph.needed_for(wanted or config.stages)
        stages = {
            name: source.data["stages"][name] for name in config.graph.order if name in needed
        }
        self._settings = Settings(stages, config.outputs, wanted)
        self._earlier = EarlierRun(self._settings, in_file.data["stages"], args.allow_changes)
        self._code = CodeRevisions({name: config.stages[name] for name in stages})
        new_folder = Path("out", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        self._manifest = Manifest(args.out or new_folder)
        self._ids: set[str] = set()

    def run(self) -> int:
        """Run the command and return its exit status."""
        args, manifest, earlier = self._args, self._manifest, self._earlier
        # Every row is checked before any runs. The rows then wait in a temporary file, so they take
        # no memory, and an edit to the prompt file during the run changes nothing.
        with tempfile.TemporaryFile() as spool:
            for row in read_rows(args.prompt, args.prompts, args.file):
                self._ids.add(row.id)
                spool.write(msgspec.json.encode(row) + b"\n")

            def rows() -> Iterator[Row]:
                spool.seek(0)
                return (msgspec.json.decode(line, type=Row) for line in spool)

            with manifest.locked():
                if args.resume:
                    earlier.read(manifest, self._given_seed, rows())
                else:
                    manifest.check_unused()
                todo = len(self._ids.difference(earlier.finished))
                self._display = display = Display(list(self._settings.stages), todo, args.verbose)
                if todo:
                    with display.shown():
                        anyio.run(self._run_rows, rows(), backend_options={"use_uvloop": True})
                else:
                    manifest.drop_unfinished(self._ids, earlier.finished)

        counts = [f"{display.ended - display.failed} finished"]
        counts += [f"{display.failed} failed"] * bool(display.failed)
        counts += [f"{len(self._ids) - todo} finished earlier"] * (todo < len(self._ids))
        counts += [f"{todo - display.ended} not run"] * (display.ended < todo)
        print(f"{', '.join(counts)}; results are in {manifest.folder}")
        if display.failed or self._omni.signal:
            note(f"To do the rest, add: --resume --out {manifest.folder}")
        return 128 + self._omni.signal if self._omni.signal else int(display.failed > 0)

    async def _run_rows(self, rows: Iterator[Row]) -> None:
        """Start the stages, and run as many rows at once as the pipeline can work on."""
        earlier = self._earlier
        seeds = (self._given_seed, earlier.run_seed, secrets.randbits(32))
        self._run_seed = next(seed for seed in seeds if seed is not None)
        try:
            async with self._omni as omni, anyio.create_task_group() as tasks:
                self._revisions = {name: each[0].revision for name, each in omni.health().items()}
                earlier.check_models(self._config.stages, self._revisions)
                for name in earlier.changed_code(self._code.current):
                    self._display.say(
                        f"stage {name!r} has new code; finished rows keep old results"
                    )
                self._manifest.drop_unfinished(self._ids, earlier.finished)
                self._display.loaded()
                unfinished = (row for row in rows if row.id not in earlier.finished)
                for _ in range(min(omni.concurrency, len(self._ids))):
                    tasks.start_soon(self._take_rows, unfinished)
        except* Aborted:
            pass  # a signal came while the stages were loading
        except* (OmniError, OSError) as group:
            raise group.exceptions[0] from None

    async def _take_rows(self, rows: Iterator[Row]) -> None:
        """Run one row after another from an iterator that all the tasks share."""
        for row in rows:
            try:
                record = await self._run_row(row)
            except Aborted:  # by a signal; the rows that are still running get their time to end
                return
            self._manifest.append(record)
            self._display.finished(record, row.title)

    async def _run_row(self, row: Row) -> Record:
        """Run the row and save its files. A row that fails keeps its finished stages' outputs."""
        seed, began = self._seed(row), time.perf_counter()
        saver = Saver(
            self._manifest.folder, file_stem(row.id if row.named else row.title[:200], row.id)
        )
        done: list[StageDone] = []
        errors: list[OmniError] = []
        try:
            inputs, wanted = row.inputs, self._settings.wanted
            if row.files:
                inputs = inputs | await anyio.to_thread.run_sync(input_files.load, row.files)
            async with self._omni.stream(
                inputs, seed=seed, params=row.params, keep_items=True, outputs=wanted
            ) as events:
                async for event in events:
                    self._display.event(row.id, event)
                    if isinstance(event, StageDone):
                        done.append(event)
                    elif isinstance(event, Result):
                        saver.warnings += event.warnings
        except Aborted:
            raise
        except OmniError as error:
            errors.append(error)
        seconds = time.perf_counter() - began
        self._code.follow_restarts(self._omni.health())
        code_revisions = self._code.current
        stages = await anyio.to_thread.run_sync(self._save_stages, done, saver, errors)
        return Record(
            id=row.id,
            inputs=row.inputs,
            input_files=input_files.map_files(lambda _, file: file.path, row.files),
            params=row.params,
            seed=seed,
            stages=stages,
            files=saver.files,
            warnings=saver.warnings,
            error=_error_entry(errors[0]) if errors else None,
            seconds=round(seconds, 4),
            run_seed=self._run_seed,
            row_digest=row.digest,
            config_digests=self._settings.digests(row.params, stages, bool(saver.warnings)),
            digest_version=VERSION,
            code_revisions=code_revisions,
            joined_clips=saver.joined,
        )

    def _seed(self, row: Row) -> int:
        """Return the row's own seed, or else one that follows from the run's."""
        if row.seed is not None:
            return row.seed
        return self._run_seed if len(self._ids) == 1 else derived_seed(self._run_seed, row.id)

    def _save_stages(
        self, done: list[StageDone], saver: Saver, errors: list[OmniError]
    ) -> dict[str, dict[str, Any]]:
        """Return each stage's manifest entry. An output that cannot be saved adds to `errors`."""
        entries = {}
        for each in done:
            try:
                entries[each.stage] = self._save_stage(each, saver)
            except (TypeError, ValueError, RecursionError) as refusal:  # a full disk ends the run
                message = f"stage {each.stage!r}: its output cannot be saved: {refusal}"
                errors.append(StageError(message, stage=each.stage))
        return entries

    def _save_stage(self, done: StageDone, saver: Saver) -> dict[str, Any]:
        """Save all of an output stage's output, and only the text of any other stage's."""
        stage, output = done.stage, done.output
        wanted = stage in (self._settings.wanted or self._config.outputs)
        entry: dict[str, Any] = {}
        if stage not in self._config.graph.mapped:
            entry |= saver.store(output if wanted else summary_of(output), stage)
        elif wanted or any(map(summary_of, output or ())):
            entry["items"] = saver.store(output if wanted else [*map(summary_of, output)], stage)
        if isinstance(options := self._config.stages[stage], ModelOptions):
            entry |= {"model": options.model, "revision": self._revisions[stage]}
        entry["params"] = saver.store(done.params, stage)
        entry |= _rounded(msgspec.structs.asdict(done.stats))
        return entry


def _error_entry(error: OmniError) -> dict[str, str | None]:
    kind, message = type(error).__name__, str(error)
    return {"type": kind, "stage": error.stage, "message": message, "traceback": error.traceback}


def _rounded(value: Any) -> Any:
    """Round the floats in a stage's statistics, and leave out the statistics that are not set."""
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items() if item is not None}
    return round(value, 4) if isinstance(value, float) else value
