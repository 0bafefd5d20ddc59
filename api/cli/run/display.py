"""What a run shows: a live table on a terminal, plain lines elsewhere."""

import logging
import re
from dataclasses import dataclass, field
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...orchestrator.results import Event, StageDone
from ...transport.messages import Progress, TextDelta
from .manifest import Record
from .rows import title


def printable(text: str) -> str:
    """Prompts and models' text must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def _one_line(text: object, width: int = 100) -> str:
    line = " ".join(printable(str(text)[: 4 * width]).split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _made(stage: dict[str, Any]) -> Any:
    if "items" in stage:
        return " | ".join(str(_made(item)) for item in stage["items"])
    picked = stage.get("label") or _media(stage) or stage.get("value", "")
    return picked if stage.get("text") is None else stage["text"]


def _media(stage: dict[str, Any]) -> str:
    kinds = (stage.get(kind) or [] for kind in ("images", "video", "audio"))
    saved = [item for kind in kinds for item in (kind if isinstance(kind, list) else [kind])]
    return ", ".join(item if isinstance(item, str) else f"{len(item)} frames" for item in saved)


@dataclass
class _StageView:
    done: int = 0
    shown: str | Progress = "loading"  # of the oldest request under way, or of the last one
    under_way: dict[str, str | Progress] = field(default_factory=dict)

    def update(self, id: str, event: TextDelta | Progress) -> None:
        if isinstance(event, Progress):
            self.under_way[id] = event
        else:
            text = self.under_way.get(id)
            self.under_way[id] = ((text if isinstance(text, str) else "") + event.text)[-200:]
        self.shown = next(iter(self.under_way.values()))


class Display(logging.Handler):
    def __init__(self, stages: list[str], total: int, verbose: bool) -> None:
        super().__init__()
        self._console = Console(highlight=False, soft_wrap=True)
        self._errors = Console(highlight=False, soft_wrap=True, stderr=True)
        self._stages = {name: _StageView() for name in stages}
        self._total = total
        self._verbose = verbose
        self._loading = True
        self._writing: str | None = None  # the stage whose plain line is not ended yet
        self._last: Event | None = None  # of a stage with `each`
        self.ended = self.failed = 0
        self._live = None
        if self._console.is_interactive:
            self._live = Live(console=self._console, get_renderable=self._table, transient=True)
            self._live.refresh_per_second = 10

    def __enter__(self) -> Self:
        logging.getLogger("omnistage").addHandler(self)
        if self._live:
            self._live.start()
        else:
            self.say(f"loading {', '.join(self._stages)}")
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("omnistage").removeHandler(self)
        if self._live:
            self._live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._verbose or record.levelno >= logging.WARNING:
            self.say(message)
        elif self._loading and (source := re.match(r"\[([\w-]+):\d+\] ", message)):
            view = self._stages.get(source[1], _StageView())  # one that is not wanted is not shown
            view.shown = f"loading: {_one_line(message[source.end() :])}"

    def say(self, message: str, style: str = "") -> None:
        (self._console if self._live else self._errors).print(Text(printable(message), style))

    def loaded(self) -> None:
        self._loading = False
        for view in self._stages.values():
            view.shown = ""

    def event(self, id: str, event: Event) -> None:
        if not isinstance(event, TextDelta | Progress | StageDone):
            return
        view = self._stages[event.stage]
        if isinstance(event, StageDone):
            view.done += 1
            view.under_way.pop(id, None)
            return
        view.update(id, event)
        if not self._live and self._total == 1:  # several streams at once would be unreadable
            piece = event.text if isinstance(event, TextDelta) else f"{event.step}/{event.total} "
            if event.item is not None:  # items take their steps together, and write in turn
                last, self._last = self._last, event
                if isinstance(event, Progress) and event.item:
                    return
                if isinstance(last, TextDelta) and last.item != event.item:
                    piece = f" | {piece}" if self._writing == event.stage else piece
            if self._writing != event.stage:
                self._end_line()
                self._writing, piece = event.stage, f"{event.stage}: {piece}"
            print(printable(piece), end="", flush=True)

    def _end_line(self) -> None:
        if self._writing is not None:
            self._writing = None
            print(flush=True)

    def finished(self, record: Record) -> None:
        self._end_line()
        self.ended += 1
        self.failed += record.error is not None
        for view in self._stages.values():
            view.under_way.pop(record.id, None)
        known_as = _one_line(title(record.inputs, record.input_files) or record.id)
        heading = f"[{self.ended}/{self._total}] {known_as} (seed {record.seed})"
        if record.error:
            self.say(f"{heading}\n  failed: {record.error['message']}", "red")
            return
        text = Text(heading, "bold")
        for name, stage in record.stages.items():
            made = _made(stage)
            whole = self._total == 1 or "images" in stage
            shown = printable(str(made)) if whole else _one_line(made)
            text.append(f"\n  {name}: {shown}", "not bold")
        for warning in record.warnings:
            text.append(f"\n  warning: {_one_line(warning, 300)}", "not bold yellow")
        self._console.print(text)

    def _table(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        for _ in range(3):
            table.add_column(no_wrap=True)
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
