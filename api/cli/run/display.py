"""Shows a run's progress: a live table on a terminal, and plain lines elsewhere."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from ...orchestrator.results import Event
from ...transport.messages import Progress, StageDone, TextDelta
from ..logs import log, printable
from .manifest import Record


def _one_line(text: str, width: int = 100) -> str:
    line = " ".join(printable(text[: 4 * width]).split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _headline(stage: dict[str, Any]) -> Any:
    """Pick what to print from a stage's manifest entry: its text, label, files or values."""
    if "items" in stage:
        return " | ".join(str(_headline(item)) for item in stage["items"])
    other = stage.get("embedding") or stage.get("scores") or ""
    picked = stage.get("label") or _file_names(stage) or stage.get("value", other)
    return picked if stage.get("text") is None else stage["text"]


def _file_names(stage: dict[str, Any]) -> str:
    kinds = (stage.get(kind) or [] for kind in ("images", "video", "audio"))
    saved = [item for kind in kinds for item in (kind if isinstance(kind, list) else [kind])]
    return ", ".join(item if isinstance(item, str) else f"{len(item)} frames" for item in saved)


@dataclass
class _StageView:
    """One stage's line in the live table."""

    done: int = 0
    shown: str | Progress = "loading"  # from the oldest running row, or else from the last one
    running: dict[str, str | Progress] = field(default_factory=dict)  # by row id

    def update(self, id: str, event: TextDelta | Progress) -> None:
        if isinstance(event, Progress):
            self.running[id] = event
        else:
            text = self.running.get(id)
            self.running[id] = ((text if isinstance(text, str) else "") + event.text)[-200:]
        self.shown = next(iter(self.running.values()))


class Display(logging.Handler):
    """Shows the rows' events and results. As a log handler, it prints warnings above the table."""

    def __init__(self, stages: list[str], total: int, verbose: bool) -> None:
        super().__init__()
        self._console = Console(highlight=False, soft_wrap=True)
        self._errors = Console(highlight=False, soft_wrap=True, stderr=True)
        self._stages = {name: _StageView() for name in stages}
        self._total = total
        self._verbose = verbose
        self._loading = True
        self._open_line: str | None = None  # the stage whose plain line has no newline yet
        self._unprinted: set[str] = set()  # stages whose text began while another's was streaming
        self._last_item_event: Event | None = None  # from a stage with `each`
        self.ended = self.failed = 0
        self._live = self._console.is_interactive

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Show the log and, on a terminal, the live table until the block ends."""
        table = Live(console=self._console, get_renderable=self._table, transient=True)
        table.refresh_per_second = 10
        if not self._live:
            self.say(f"loading {', '.join(self._stages)}")
        log.addHandler(self)
        try:
            with table if self._live else nullcontext():
                yield
        finally:
            log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._verbose or record.levelno >= logging.WARNING:
            self.say(message)
        elif self._loading and (source := re.match(r"\[([\w-]+):\d+\] ", message)):
            view = self._stages.get(source[1], _StageView())  # a stage may not be wanted
            view.shown = f"loading: {_one_line(message[source.end() :])}"

    def say(self, message: str, style: str = "") -> None:
        (self._console if self._live else self._errors).print(Text(printable(message), style))

    def loaded(self, total: int) -> None:
        """Note that the stages have loaded, and that `total` rows will run."""
        self._loading, self._total = False, total
        for view in self._stages.values():
            view.shown = ""

    def event(self, id: str, event: Event) -> None:
        if isinstance(event, StageDone):
            self._stages[event.stage].done += 1
            self._stages[event.stage].running.pop(id, None)
        elif isinstance(event, TextDelta | Progress):
            self._stages[event.stage].update(id, event)
            if not self._live and self._total == 1:  # several streams at once would be unreadable
                self._print_plain(event)

    def _print_plain(self, event: TextDelta | Progress) -> None:
        """Add the event to its stage's line of plain output."""
        if isinstance(event, TextDelta) and self._open_line not in (None, event.stage):
            view = self._stages[str(self._open_line)]
            if view.running and isinstance(view.shown, str):
                self._unprinted.add(event.stage)
        if event.stage in self._unprinted:
            return  # two texts would alternate word by word; the results show this one whole
        text = event.text if isinstance(event, TextDelta) else f"{event.step}/{event.total} "
        if event.item is not None:
            last, self._last_item_event = self._last_item_event, event
            if isinstance(event, Progress) and event.item:
                return  # the items take their steps together, so the first one stands for all
            if isinstance(last, TextDelta) and last.item != event.item:  # their texts come in turn
                text = f" | {text}" if self._open_line == event.stage else text
        if self._open_line != event.stage:
            self._end_line()
            self._open_line, text = event.stage, f"{event.stage}: {text}"
        print(printable(text), end="", flush=True)

    def _end_line(self) -> None:
        if self._open_line is not None:
            self._open_line = None
            print(flush=True)

    def finished(self, record: Record, title: str) -> None:
        """Count a row that has ended, and print its results or its error."""
        self._end_line()
        self.ended += 1
        self.failed += record.error is not None
        for view in self._stages.values():
            view.running.pop(record.id, None)
        title = _one_line(title or record.id)
        heading = f"[{self.ended}/{self._total}] {title} (seed {record.seed})"
        if record.error:
            self.say(f"{heading}\n  failed: {record.error['message']}", "red")
            return
        parts = [(heading, "bold")]
        for name, stage in record.stages.items():
            clean = printable if self._total == 1 or "images" in stage else _one_line
            parts.append((f"\n  {name}: {clean(str(_headline(stage)))}", ""))
        for warning in record.warnings:
            parts.append((f"\n  warning: {_one_line(warning, 300)}", "yellow"))
        if self._live:
            self._console.print(Text.assemble(*parts))
        else:  # rich takes longer to print a row than a quick stage takes to run it
            print("".join(text for text, _ in parts), flush=True)

    def _table(self) -> RenderableType:
        table = Table.grid(*(Column(no_wrap=True) for _ in range(3)), padding=(0, 2))
        room = max(10, self._console.width - max(map(len, self._stages)) - 22)
        for name, view in self._stages.items():
            now: RenderableType
            if isinstance(shown := view.shown, Progress):
                now = ProgressBar(shown.total, shown.step, width=min(room, 30))
            else:
                now = Text(" ".join(printable(shown).split())[-room:])
            table.add_row(Text(name, "cyan"), f"{view.done}/{self._total}", now)
        failed = f", {self.failed} failed" if self.failed else ""
        return Group(table, Text(f"{self.ended} of {self._total} finished{failed}", "dim"))
