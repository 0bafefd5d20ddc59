"""`omnistage run`: a batch of prompts through a pipeline, into a folder."""

import secrets
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
from msgspec import structs

from ...orchestrator.config.arguments import checked_seed, wanted_outputs
from ...orchestrator.config.loading import Source
from ...orchestrator.orchestrator import Orchestrator
from ...orchestrator.results import Result, StageDone
from ...stages.options.common import ModelOptions
from ...stages.types.openai import OpenAIOutput
from ...stages.types.task import TaskOutput
from ...stages.types.text import TextOutput
from ...transport.errors import Aborted, InvalidRequest, OmniError, StageError
from ..overrides import overridden
from . import input_files
from .code import CodeRevisions
from .digests import VERSION, Settings
from .display import Display
from .files import Saver, text_fields
from .manifest import Manifest, Record
from .resume import EarlierRun
from .rows import Prompts, Row, derived_seed


def run(in_file: Source, args: Namespace) -> int:
    """Runs the config that `--set` makes of `in_file`. Returns the exit status."""
    source = overridden(in_file, args.set)
    omni = Orchestrator(source, handle_signals=True)
    if args.allow_changes and not args.resume:
        raise InvalidRequest("--allow-changes has no effect without --resume")
    if args.resume and args.out is None:
        raise InvalidRequest("--resume needs the --out of the run to go on with")
    seed = None if args.seed is None else checked_seed(args.seed)
    wanted, order = args.want and wanted_outputs(omni.config, args.want), omni.config.graph.order
    if wanted:
        needed = omni.config.graph.needed_for(wanted)
        order = [name for name in order if name in needed]
    stages = {name: source.data["stages"][name] for name in order}
    settings = Settings(stages, omni.config.outputs, wanted)
    earlier = EarlierRun(settings, in_file.data["stages"], allow_changes=args.allow_changes)
    with tempfile.TemporaryFile() as spool:
        prompts = Prompts(args.prompt, args.prompts, spool, input_files.from_flags(args.file))
        with Manifest(args.out or _new_folder()) as manifest:
            if args.resume:
                earlier.read(manifest, seed, prompts)
            else:
                manifest.check_unused()
            todo = sum(row.id not in earlier.finished for row in prompts)
            display = Display(order, todo, args.verbose)
            if todo:
                batch = Batch(
                    omni,
                    prompts=prompts,
                    manifest=manifest,
                    display=display,
                    settings=settings,
                    earlier=earlier,
                    seed=seed,
                )
                with display:
                    anyio.run(batch.run, backend_options={"use_uvloop": True})
            else:
                manifest.drop_unfinished(prompts, earlier.finished)

    counts = [f"{display.ended - display.failed} finished"]
    counts += [f"{display.failed} failed"] * bool(display.failed)
    counts += [f"{len(prompts) - todo} finished earlier"] * (todo < len(prompts))
    counts += [f"{todo - display.ended} not run"] * (display.ended < todo)
    print(f"{', '.join(counts)}; results are in {manifest.folder}")
    if display.failed or omni.signal:
        print(f"To do the rest, add: --resume --out {manifest.folder}", file=sys.stderr)
    return 128 + omni.signal if omni.signal else int(display.failed > 0)


def _new_folder() -> Path:
    return Path("out", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _error_entry(error: OmniError) -> dict[str, str | None]:
    return {
        "type": type(error).__name__,
        "stage": error.stage,
        "message": str(error),
        "traceback": error.traceback,
    }


def _texts(output: Any) -> dict[str, Any]:
    """What is saved of a stage that is not among the outputs."""
    if isinstance(output, TextOutput | OpenAIOutput):
        return text_fields(output, tensors=False)
    named = ("value", "text") if isinstance(output, TaskOutput) else ("value",)
    return {name: text for name in named if isinstance(text := getattr(output, name, None), str)}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items() if item is not None}
    return round(value, 4) if isinstance(value, float) else value


class Batch:
    """Runs the rows that are not finished, and saves each one as it ends."""

    def __init__(
        self,
        omni: Orchestrator,
        *,
        prompts: Prompts,
        manifest: Manifest,
        display: Display,
        settings: Settings,
        earlier: EarlierRun,
        seed: int | None,
    ) -> None:
        self._omni = omni
        self._prompts = prompts
        self._manifest = manifest
        self._display = display
        self._settings = settings
        self._wanted = settings.wanted
        self._earlier = earlier
        self._code = CodeRevisions({name: omni.config.stages[name] for name in settings.stages})
        seeds = (seed, earlier.run_seed, secrets.randbits(32))
        self._run_seed = next(seed for seed in seeds if seed is not None)

    async def run(self) -> None:
        try:
            async with self._omni:
                await self._run_rows()
        except* Aborted:
            pass  # a signal came while the stages were loading
        except* (OmniError, OSError) as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    async def _run_rows(self) -> None:
        self._revisions = {name: each[0].revision for name, each in self._omni.health().items()}
        self._earlier.check_models(self._omni.config.stages, self._revisions)
        for name in self._earlier.changed_code(self._code.current):
            self._display.say(f"stage {name!r} has new code; finished rows keep the old results")
        self._manifest.drop_unfinished(self._prompts, self._earlier.finished)
        self._display.loaded()
        rows = (row for row in self._prompts if row.id not in self._earlier.finished)
        async with anyio.create_task_group() as tasks:
            for _ in range(min(self._omni.concurrency, len(self._prompts))):
                tasks.start_soon(self._take_from, rows)

    async def _take_from(self, rows: Iterator[Row]) -> None:
        for row in rows:
            try:
                record = await self._run_row(row)
            except Aborted:  # by a signal; the rows that are still running get their time to end
                return
            self._manifest.append(record)
            self._display.finished(record)

    def _seed(self, row: Row) -> int:
        if row.seed is not None:
            return row.seed
        if len(self._prompts) == 1:
            return self._run_seed
        return derived_seed(self._run_seed, row.id)

    async def _run_row(self, row: Row) -> Record:
        seed, began = self._seed(row), time.perf_counter()
        done: list[StageDone] = []
        warnings: list[str] = []
        error: OmniError | None = None
        try:
            inputs = row.inputs
            if row.pictures:
                inputs = inputs | await anyio.to_thread.run_sync(input_files.load, row.pictures)
            stream = self._omni.stream(
                inputs, seed=seed, params=row.params, keep_items=True, outputs=self._wanted
            )
            async with stream as events:
                async for event in events:
                    self._display.event(row.id, event)
                    if isinstance(event, StageDone):
                        done.append(event)
                    elif isinstance(event, Result):
                        warnings = event.warnings
        except Aborted:
            raise
        except OmniError as failure:
            error = failure
        seconds = time.perf_counter() - began
        saver = Saver(self._manifest.folder, row)
        stages: dict[str, dict[str, Any]] = {}

        def save() -> None:
            nonlocal error
            for each in done:
                try:
                    stages[each.stage] = self._describe(each, saver)
                except (TypeError, ValueError, RecursionError) as refusal:  # not a full disk
                    message = f"stage {each.stage!r}: its output cannot be saved: {refusal}"
                    error = error or StageError(message, stage=each.stage)

        self._code.follow_restarts(self._omni.health())
        code_revisions = self._code.current
        await anyio.to_thread.run_sync(save)
        warnings = warnings + saver.warnings
        return Record(
            id=row.id,
            inputs=row.inputs,
            input_files=input_files.paths(row.pictures),
            params=row.params,
            seed=seed,
            stages=stages,
            files=saver.files,
            warnings=warnings,
            error=_error_entry(error) if error else None,
            seconds=round(seconds, 4),
            run_seed=self._run_seed,
            row_digest=row.digest,
            config_digests=self._settings.digests(
                params=row.params, ran=stages, warned=bool(warnings)
            ),
            digest_version=VERSION,
            code_revisions=code_revisions,
            joined_clips=saver.joined,
        )

    def _describe(self, done: StageDone, saver: Saver) -> dict[str, Any]:
        options = self._omni.config.stages[done.stage]
        entry: dict[str, Any] = {}
        wanted = done.stage in (self._wanted or self._omni.config.outputs)
        if done.stage not in self._omni.config.graph.mapped:
            entry |= saver.store(done.output if wanted else _texts(done.output), done.stage)
        elif wanted or any(map(_texts, done.output or ())):
            items = done.output if wanted else list(map(_texts, done.output))
            entry["items"] = saver.store(items, done.stage)
        if isinstance(options, ModelOptions):
            entry |= {"model": options.model, "revision": self._revisions[done.stage]}
        timings: dict[str, Any] = _rounded(structs.asdict(done.stats))
        return entry | {"params": saver.store(done.params, done.stage)} | timings
