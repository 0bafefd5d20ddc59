"""One denoiser's forward over the ranks: all have the same arguments, and get the same output."""

import functools
import logging
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ....transport.errors import ConfigError
from ...model.engine import tensors_of
from ...model.tolerance import agrees
from ...ranks.process_group import ProcessGroup, world
from ...runtime.device.memory import give_back, is_out_of_memory
from ..merge import Call, Denoiser, Path, map_tensors, select_rows
from .blocks import Relay
from .sequence import SequenceSplit, TooShort

log = logging.getLogger(__name__)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Spread:
    """`close` are the ranks whose collectives are inside the model's forward. The others only
    exchange rows and blocks' outputs around it, so one of those can raise by itself, and tell."""

    def __init__(
        self,
        denoiser: Denoiser,
        close: ProcessGroup,
        rows: ProcessGroup,
        sequence: SequenceSplit | None,
        relay: Relay | None,
        is_changed: Callable[[], bool],
    ) -> None:
        self._denoiser, self._stock = denoiser, denoiser.forward
        self._close, self._rows, self._sequence, self._relay = close, rows, sequence, relay
        # Processors that a call has swapped in, as PAG's, tie rows together and know of no ranks.
        self._is_changed = is_changed
        self._whole_because: Exception | None = None
        denoiser.forward = lambda *args, **kwargs: self._run([(args, kwargs)])[0]

    def _by_rows(self, arguments: dict[str, Any], per_row: set[Path], rows: int) -> Any:
        """Each rank takes as many rows, the last one again if there are too few. Along a line of
        blocks they go in several batches, so that its ranks work at once."""
        team, denoiser = self._rows, self._denoiser
        if self._is_changed():
            return denoiser.forward(**arguments)
        each = -(-rows // team.size)
        own = [min(row, rows - 1) for row in range(team.rank * each, (team.rank + 1) * each)]
        size = -(-each // self._relay.team.size) if self._relay else each
        batches = [own[start : start + size] for start in range(0, each, size)]
        outputs = self._run([((), select_rows(arguments, per_row, batch)) for batch in batches])
        paths = denoiser.observe(outputs[0], size)
        output = denoiser.joined(outputs, paths)
        if team.size == 1:
            return output
        gathered = [team.gather(tensor) for tensor in tensors_of(output)]
        members = [iter(tensors) for tensors in zip(*gathered, strict=True)]
        outputs = [map_tensors(output, lambda _, own=own: next(own)) for own in members]
        return select_rows(denoiser.joined(outputs, paths), paths, list(range(rows)), output=True)

    def _run(self, batches: list[Arguments]) -> list[Any]:
        outputs, failure, relay = [], None, self._relay
        for args, kwargs in batches:  # all of them: the next rank expects as many
            try:
                with relay.passing() if relay else nullcontext():
                    outputs.append(self._forward(args, kwargs))
            except Exception as error:
                failure = failure or error
        if self._close.size < world().size:
            world().raise_any(failure)
        elif failure:
            raise failure
        return map_tensors(outputs, relay.from_last) if relay else outputs

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._sequence and self._sequence.usable and not self._is_changed():
            try:
                with self._close.together(), self._sequence.splitting():
                    return self._stock(*args, **kwargs)
            except Exception as error:  # the weights are whole, so the forward can be too
                if is_out_of_memory(error):
                    raise
                if not isinstance(error, TooShort) and self._whole_because is None:
                    log.warning("a forward runs whole on each rank; split, it raised %r", error)
                    self._whole_because = error.with_traceback(None)
        with self._close.together():
            return self._stock(*args, **kwargs)

    def check(self, call: Call) -> None:
        """Refuses a mode that changes this call's output, and starts to split rows."""
        denoiser = call.denoiser
        denoiser.by_rows = None
        self._whole_because = None
        expected = denoiser.merged([call])
        if self._relay:
            self._relay.check(expected)
        if self._sequence:
            self._check_sequence(self._sequence, call, expected)
        if self._rows.size > 1 or self._relay:
            denoiser.by_rows = self._by_rows
            calls = [call] * -(-2 // call.rows)
            try:
                same = agrees(
                    denoiser.merged(calls),
                    expected * len(calls),
                    lambda: [denoiser.forward(**call.arguments)] * len(calls),
                )
                why = "" if same else "gives another output"
            except Exception as error:
                why = f"raises {error!r}"
            if why:
                denoiser.by_rows = None
                if self._rows.size > 1:
                    raise ConfigError(f"parallel: split by rows, this model's forward {why}")

    def _check_sequence(self, split: SequenceSplit, call: Call, got: Any) -> None:
        refusal = f"parallel.{split.mode}: split as diffusers plans it, this pipeline's forward"
        if self._whole_because:
            raise ConfigError(f"{refusal} raises {self._whole_because!r}")
        whole = functools.partial(call.denoiser.merged, [call])
        split.usable = False
        try:
            same = agrees(got, whole(), whole)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.warning("the split forward is unchecked: a whole one does not fit in memory")
            give_back()
            return
        finally:
            split.usable = True
        if not same:
            raise ConfigError(f"{refusal} gives another output")
