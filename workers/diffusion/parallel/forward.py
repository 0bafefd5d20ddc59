"""Runs one denoiser forward over the ranks, which all have its arguments and get its output."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ....transport.errors import ConfigError
from ...model.rows import join, select_rows
from ...model.tolerance import Mismatch, agrees, verified
from ...nested import Path, leaves, map_leaves
from ...ranks.process_group import ProcessGroup, world
from ...runtime.device.memory import free_cached_memory, is_out_of_memory
from ..merge import Call, SharedModel
from ..verify import find_layout
from .blocks import BlockRange
from .sequence import SequenceSplit, TooShort

log = logging.getLogger(__name__)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(kw_only=True)
class ParallelForward:
    """Replaces a denoiser's forward with one that combines the parallel modes."""

    denoiser: SharedModel
    # The ranks whose collectives are inside the forward, so that they must all fail or none. The
    # others only exchange data around it, so one of those can fail alone and then tell the rest.
    inner: ProcessGroup
    data: ProcessGroup  # The ranks that divide the rows.
    sequence: SequenceSplit | None
    blocks: BlockRange | None
    # Whether a call has swapped attention processors in, as PAG does. Those tie rows together and
    # know nothing of ranks, so the forward is then not split by rows or by tokens.
    is_changed: Callable[[], bool]
    _split_error: Exception | None = None  # The first reason why a split sequence ran unsplit.

    def __post_init__(self) -> None:
        self._stock = self.denoiser.forward
        self.denoiser.forward = lambda *args, **kwargs: self._run([(args, kwargs)])[0]

    def _by_rows(self, arguments: dict[str, Any], per_row: set[Path], rows: int) -> Any:
        """Give each rank an equal number of rows, repeating the last row if there are too few.

        With `pipeline`, a rank's rows go in micro-batches, so that all blocks work at once."""
        if self.is_changed():
            return self.denoiser.forward(**arguments)
        rank, per_rank = self.data.rank, -(-rows // self.data.size)
        own = [min(row, rows - 1) for row in range(rank * per_rank, (rank + 1) * per_rank)]
        size = -(-per_rank // self.blocks.group.size) if self.blocks else per_rank
        batches = [own[start : start + size] for start in range(0, per_rank, size)]
        outputs = self._run([((), select_rows(arguments, per_row, batch)) for batch in batches])
        paths = self.denoiser.outputs
        output = join(outputs, paths) if len(outputs) > 1 else outputs[0]
        if self.data.size == 1:
            return output
        gathered = [self.data.all_gather(tensor) for tensor in leaves(output, Tensor)]
        by_rank = [iter(tensors) for tensors in zip(*gathered, strict=True)]
        outputs = [map_leaves(output, partial(next, tensors), Tensor) for tensors in by_rank]
        return select_rows(join(outputs, paths), paths, list(range(rows)))

    def _run(self, batches: list[Arguments]) -> list[Any]:
        """Run this rank's micro-batches, and raise on every rank if any rank has failed."""
        outputs, failure = [], None
        for args, kwargs in batches:  # This goes on after a failure: the next rank expects all.
            try:
                with self.blocks.passing() if self.blocks else nullcontext():
                    outputs.append(self._forward(args, kwargs))
            except Exception as error:
                failure = failure or error
        if self.inner.size < world().size:
            world().raise_any(failure)
        elif failure:
            raise failure
        return self.blocks.from_last_rank(outputs) if self.blocks else outputs

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one forward on this rank's tokens, or on all tokens if they cannot be split."""
        if self.sequence and self.sequence.usable and not self.is_changed():
            try:
                with self.inner.together(), self.sequence.splitting():
                    return self._stock(*args, **kwargs)
            except Exception as error:  # This mode shards no weights, so it can run unsplit.
                if is_out_of_memory(error):
                    raise
                if not isinstance(error, TooShort) and self._split_error is None:
                    log.warning("a forward runs whole on each rank; split, it raised %r", error)
                    self._split_error = error.with_traceback(None)
        with self.inner.together():
            return self._stock(*args, **kwargs)

    def check(self, call: Call) -> None:
        """Refuse a mode that changes this call's output, and then start to split rows."""
        denoiser = self.denoiser
        denoiser.by_rows = self._split_error = None
        expected = denoiser.merged([call])
        if self.blocks:
            self.blocks.check(expected)
        if self.sequence:
            self._check_sequence(self.sequence, call, expected)
        if self.data.size == 1 and not self.blocks:
            return
        copies = 2 if call.rows == 1 else 1  # A single row would not be split.
        try:
            if not (described := find_layout(call)):
                raise Mismatch(f"a merged forward {denoiser.refused[call.kind]}")
            denoiser.by_rows = self._by_rows
            verified(
                lambda: denoiser.merged([described] * copies),
                expected * copies,
                lambda: [denoiser.forward(**call.arguments)] * copies,
            )
        except Exception as error:
            denoiser.by_rows = None  # `pipeline` still works, without micro-batches.
            if self.data.size > 1:
                raise ConfigError(f"parallel: splitting the rows failed: {error}") from error

    def _check_sequence(self, split: SequenceSplit, call: Call, got: Any) -> None:
        """Refuse a split of the tokens whose output, `got`, differs from an unsplit forward's."""
        refusal = f"parallel.{split.mode}: split as diffusers plans it, this pipeline's forward"
        if self._split_error:
            raise ConfigError(f"{refusal} raises {self._split_error!r}")
        unsplit = partial(self.denoiser.merged, [call])
        split.usable = False
        try:
            if not agrees(got, unsplit(), unsplit):
                raise ConfigError(f"{refusal} gives another output")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.warning("the split forward is unchecked: a whole one does not fit in memory")
            free_cached_memory()
        finally:
            split.usable = True
