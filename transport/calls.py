"""The messages that ask a stage to do something between two steps, and that get one answer.

An `Rpc` calls one of the user's own methods by name. Every other call is a `Control`, with a type
of its own. The answer is a `Reply`, a `Failed` or a `Dropped` from messages.py."""

import re
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct


class _Header(Struct, frozen=True, kw_only=True, tag=True, array_like=True):
    """The fields of every call. `StageClient.call` fills in `id` and `deadline`."""

    id: int = 0
    deadline: float = 0  # Seconds since the epoch. A call that has expired is not started.
    rank: int | None = None  # The only rank to run the call; None for all.
    answer_from: int | None = 0  # The rank that answers; None for a list of all answers.


class Rpc(_Header, frozen=True):
    """Call one of `Ready.methods`: a method of a function stage, an engine or an extension."""

    method: str
    args: list[Any]
    kwargs: dict[str, Any]


class Control(_Header, frozen=True, kw_only=True):
    """A call that the orchestrator makes, at a moment that it has made safe.

    The stage passes it to the handler that `Engine.controls` has for its type."""

    method: ClassVar[str]  # The class's name in snake case, such as "add_lora".
    spool: Path | None = None  # The orchestrator's spool, if the stage has to use its own copy.

    def __init_subclass__(cls) -> None:
        cls.method = re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()


# Calls behind the Orchestrator's methods of the same names.


class AddLora(Control, frozen=True):
    """Add an adapter, in place of any with the same name."""

    name: str
    source: Any  # The Path of the copy in the spool, or a hub id.
    path: str  # Where the user's adapter was found.
    load_kwargs: dict[Any, Any]
    pin: bool
    proven: bool = False  # The adapter has loaded before, so loading can wait for its first use.


class RemoveLora(Control, frozen=True):
    """Remove an adapter. It is unloaded once its running requests have ended."""

    name: str


class PinLora(Control, frozen=True):
    """Keep an adapter loaded, or let it be evicted again."""

    name: str
    pinned: bool


class ListLoras(Control, frozen=True):
    """Describe each adapter."""


class Sleep(Control, frozen=True):
    """Drop the caches, and move the weights to the CPU (level 1) or discard them (level 2)."""

    level: int


class WakeUp(Control, frozen=True):
    """Restore what the tags name: "weights", "kv_cache" or both."""

    tags: list[str]


class UpdateWeights(Control, frozen=True):
    """Load weights from the spool, which has one file for each."""

    files: dict[str, Path]
    version: int | str


class SwapPipeline(Control, frozen=True):
    """Build another diffusers pipeline class around the loaded components, and warm it up."""

    pipeline_class: str
    warmup: Any


class StartProfile(Control, frozen=True):
    """Start the "torch" or the "cuda" profiler. `folder` and `settings` are for torch's."""

    profiler: str
    folder: Path | None
    settings: dict[str, Any]


class StopProfile(Control, frozen=True):
    """Stop the profiler, and write its trace."""


# Calls that prepare a change. They leave the model as it is, so the stage goes on serving.


class ResolveRevision(Control, frozen=True):
    """Find the commit of a hub repository."""

    repository: str
    load_kwargs: dict[Any, Any]


class CheckWeights(Control, frozen=True):
    """Check that new weights fit the model, and return the model's name for each."""

    specs: dict[str, tuple[list[int], bool]]  # Each one's shape, and whether it is floating-point.
    component: str | None


class SpoolTensors(Control, frozen=True):
    """Write checked tensors to a folder of the spool."""

    tensors: dict[str, Any]
    folder: Path


class SpoolFiles(Control, frozen=True):
    """Check the tensors in safetensors files, and write them to a folder of the spool."""

    sources: list[Path]
    component: str | None
    folder: Path


# Calls that copy the spool's files to and from a stage on another machine.


class PruneFiles(Control, frozen=True):
    """Delete all files but `keep`, make `folders`, and return whether each of `wanted` exists."""

    keep: list[Path]
    wanted: list[Path]
    folders: list[Path]


class PutFile(Control, frozen=True):
    """Write one chunk of a file. The file gets its name with the last chunk."""

    file: Path
    offset: int
    data: bytes
    last: bool


class GetFile(Control, frozen=True):
    """Read one chunk of a file."""

    file: Path
    offset: int
    size: int


LoraCall = AddLora | RemoveLora | PinLora | ListLoras
ModelCall = Sleep | WakeUp | UpdateWeights | SwapPipeline
PublicControl = LoraCall | ModelCall | StartProfile | StopProfile
Preparation = ResolveRevision | CheckWeights | SpoolTensors | SpoolFiles
Call = Rpc | PublicControl | Preparation | PruneFiles | PutFile | GetFile
