"""`omnistage check --run`: starts the stages, and says how each shares its steps."""

import sys
from argparse import Namespace

from ..orchestrator.config.loading import Source
from ..orchestrator.results import ReplicaHealth
from ..orchestrator.sync import SyncOrchestrator
from ..transport.errors import Aborted, OmniError, StageError
from .logs import show_warnings
from .run import input_files
from .run.display import printable
from .run.rows import check_distinct

_UNDECIDED = "until a first request"
_USUAL_REASONS = {  # a stage gives none for these
    "packed": "its requests' tokens share a forward",
    "batched": "`batched` is on, so requests share a call",
    "calls": "`batched` is off, so each request is a call",
}


def report_modes(source: Source, args: Namespace) -> int:
    """Returns the exit status."""
    example = {} if args.prompt is None else {"prompt": args.prompt}
    files = input_files.from_flags(args.file)
    check_distinct(example, files, "--file")
    example |= input_files.load(files)
    show_warnings(args.verbose)
    omni = SyncOrchestrator(source, handle_signals=True)
    print(f"loading {', '.join(omni.config.graph.order)}", file=sys.stderr)
    try:
        with omni:
            try:
                for warning in omni.generate(example).warnings if example else ():
                    print(printable(f"warning: {warning}"), file=sys.stderr)
            except OmniError as error:
                message = f"the example failed: {error}"
                raise StageError(message, traceback=error.traceback) from None
            finally:
                if not omni.signal:
                    health = omni.health()
                    for name in omni.config.graph.order:
                        _report(name, health[name], bool(example))
    except (Aborted, StageError):
        if not omni.signal:
            raise
    return 128 + omni.signal if omni.signal else 0


def _report(stage: str, replicas: list[ReplicaHealth], had_example: bool) -> None:
    verdicts: dict[str, list[str]] = {}
    for replica in replicas:
        mode = replica.mode if replica.state == "ready" else replica.state
        reason = replica.reason or _USUAL_REASONS.get(mode)
        verdict = f"{mode} ({reason})" if reason else mode
        verdicts.setdefault(verdict, []).append(str(replica.index))
    for verdict, indices in verdicts.items():
        which = f", replica {', '.join(indices)}" if len(verdicts) > 1 else ""
        print(printable(f"{stage}{which}: {verdict}"))
    if all(replica.reason.startswith(_UNDECIDED) for replica in replicas):
        print(
            f"  {'That request could not serve as its example. ' * had_example}"
            "To give one, add a PROMPT and any --file NAME=PATH that it needs, "
            "or set the stage's `warmup`."
        )
