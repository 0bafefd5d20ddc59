"""Runs the rows that are not finished yet, and saves each one as it ends."""

import asyncio
import secrets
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
from ...orchestrator.observer import Observer
from ...orchestrator.orchestrator import Orchestrator
from ...orchestrator.results import Result
from ...orchestrator.saving import Saver, file_stem, summary_of
from ...stages.options.common import ModelOptions
from ...transport.errors import Aborted, InvalidRequest, OmniError, StageError
from ...transport.messages import StageDone
from ..logs import note
from ..overrides import overridden
from . import input_files
from .code import CodeRevisions
from .digests import VERSION, Settings
from .display import Display
from .manifest import Manifest, Record
from .results import write_results
from .resume import EarlierRun
from .rows import Declared, Row, Rows, derived_seed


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
        self._needed = config.graph.needed_for(wanted or config.graph.order)
        used = config.graph.with_callees(self._needed)
        stages = {name: source.data["stages"][name] for name in config.graph.listed if name in used}
        self._settings = Settings(stages, config.outputs, wanted)
        self._earlier = EarlierRun(self._settings, in_file.data["stages"], args.allow_changes)
        self._code = CodeRevisions({name: config.stages[name] for name in stages})
        new_folder = Path("out", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        self._manifest = Manifest(args.out or new_folder)
        self._has_begun = False

    def run(self) -> int:
        """Run the command and return its exit status."""
        args, manifest = self._args, self._manifest
        self._rows = rows = Rows(args.prompt, args.prompts, args.file, args.each)
        rows.build(Declared.by(self._config, self._needed))
        with manifest.locked():
            if args.resume:
                self._earlier.read(manifest, self._given_seed)
            else:
                manifest.check_unused()
            manifest.check_results_are_ours(args.prompts)
            # Rows with columns get their ids only once the stages have loaded.
            self._todo = len(rows) - (0 if rows.has_columns else self._earlier.count_finished(rows))
            self._display = display = Display([*self._settings.stages], self._todo, args.verbose)
            try:
                if self._todo:
                    with display.shown():
                        anyio.run(self._run_rows, backend_options={"use_uvloop": True})
                else:
                    self._begin()
            finally:
                if self._has_begun:
                    write_results(manifest, rows, self._settings.stages)

        todo = self._todo
        counts = [f"{display.ended - display.failed} finished"]
        counts += [f"{display.failed} failed"] * bool(display.failed)
        counts += [f"{len(rows) - todo} finished earlier"] * (todo < len(rows))
        counts += [f"{todo - display.ended} not run"] * (display.ended < todo)
        summary = ", ".join(counts) if self._has_begun else "stopped before any row began"
        print(f"{summary}; results are in {manifest.folder}")
        if self._config.result_cache and args.seed is None and display.ended:
            note(f"To reuse what stages have sampled here, add: --seed {self._run_seed}")
        if display.failed or self._omni.signal:
            note(f"To do the rest, add: --resume --out {manifest.folder}")
        return 128 + self._omni.signal if self._omni.signal else int(display.failed > 0)

    async def _run_rows(self) -> None:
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
                # A pass over many rows takes long, and the loop must go on hearing the stages.
                if self._rows.has_columns:
                    await anyio.to_thread.run_sync(self._read_columns)
                await anyio.to_thread.run_sync(self._begin)
                self._display.loaded(self._todo)
                rows = iter(self._rows)
                for _ in range(min(omni.concurrency, self._todo)):
                    tasks.start_soon(self._take_rows, rows)
        except* Aborted:
            pass  # a signal came before the first row began
        except* (OmniError, OSError) as group:
            raise group.exceptions[0] from None

    def _read_columns(self) -> None:
        """Check every row again, now with the names and types that the loaded stages declare."""
        omni, rows = self._omni, self._rows
        declared = Declared.by(self._config, self._needed, Observer(omni).ready)
        rows.build(declared, stopped=lambda: omni.signal)
        if omni.signal:
            raise Aborted("stopped while the rows were being checked")
        self._todo = len(rows) - self._earlier.count_finished(rows)
        if rows.carried:
            self._display.say(f"carried to the results, unread: {', '.join(rows.carried)[:500]}")

    def _begin(self) -> None:
        """Make the first change to the output folder. Nothing is refused after this."""
        self._manifest.drop_unfinished(self._rows, self._earlier.finished)
        self._has_begun = True

    async def _take_rows(self, rows: Iterator[Row]) -> None:
        """Run one row after another from an iterator that all the tasks share."""
        for row in rows:
            if row.id in self._earlier.finished:
                await asyncio.sleep(0)  # a long stretch of these must not block the loop
                continue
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
        if done and all(map(_needs_no_file, done)):  # a thread would cost more than the work
            stages = self._save_stages(done, saver, errors)
        else:
            stages = await anyio.to_thread.run_sync(self._save_stages, done, saver, errors)
        called = self._config.graph.with_callees(stages).difference(stages)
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
            config_digests=self._settings.digests(
                row.params, {*stages, *called}, bool(saver.warnings)
            ),
            digest_version=VERSION,
            code_revisions=code_revisions,
            joined_clips=saver.joined,
            carried=row.carried,
            called={name: self._revisions[name] for name in sorted(called)},
        )

    def _seed(self, row: Row) -> int:
        """Return the row's own seed, or else one that follows from the run's."""
        if row.seed is not None:
            return row.seed
        return self._run_seed if len(self._rows) == 1 else derived_seed(self._run_seed, row.id)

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


def _needs_no_file(done: StageDone) -> bool:
    """Whether a stage's output and parameters are only texts and numbers."""
    output = done.output
    fields = msgspec.structs.astuple(output) if isinstance(output, msgspec.Struct) else (output,)
    return all(isinstance(v, str | int | float | None) for v in (*fields, *done.params.values()))


def _error_entry(error: OmniError) -> dict[str, str | None]:
    kind, message = type(error).__name__, str(error)
    return {"type": kind, "stage": error.stage, "message": message, "traceback": error.traceback}


def _rounded(value: Any) -> Any:
    """Round the floats in a stage's statistics, and leave out the statistics that are not set."""
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items() if item is not None}
    return round(value, 4) if isinstance(value, float) else value
