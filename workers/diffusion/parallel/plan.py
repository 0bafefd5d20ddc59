"""Applies a stage's `parallel` to its pipeline, and checks the result on the warm-up example."""

import math
from functools import partial
from typing import Any

import numpy as np

from ....stages.options.parallel import DiffusionParallel
from ....transport.errors import ConfigError
from ...ranks.process_group import ProcessGroup, world
from ..blocks import skippable
from ..merge import Call, SharedModel
from ..pipeline import Pipeline
from ..run import Run, first_calls
from .blocks import BlockRange
from .forward import ParallelForward
from .sequence import SequenceSplit
from .sharding import apply_fsdp, apply_tensor_parallel, resetting_fsdp
from .tiles import TileSplit

# With these, the pipeline is loaded on the CPU, since the device may not fit the whole models.
SHARDING_MODES = frozenset({"tensor", "pipeline", "hsdp"})


class Plan:
    """Arranges the ranks in a grid with an axis for each mode, and applies the modes.

    A stage creates it and then calls `intercept` and `check`, on all of its ranks."""

    def __init__(self, parallel: DiffusionParallel, pipeline: Pipeline) -> None:
        self._parallel, self._pipeline = parallel, pipeline
        self._groups = {str([world().members]): world()}
        self._blocks: dict[str, BlockRange] = {}
        self._sequences: dict[str, SequenceSplit] = {}
        self._forwards: dict[SharedModel, ParallelForward] = {}
        denoisers, device = pipeline.denoisers, pipeline.device
        if not denoisers and (modes := [mode for mode in parallel.modes if mode != "vae"]):
            raise ConfigError(f"parallel.{modes[0]}: none of its components takes a timestep")
        if parallel.tensor > 1:
            for model in _with_plan(denoisers, "tensor", "_tp_plan", parallel.tensor).values():
                apply_tensor_parallel(model, self._group("tensor"))
        if parallel.ulysses * parallel.ring > 1:
            mode = "ulysses" if parallel.ulysses > 1 else "ring"
            groups = self._group("ring", "ulysses"), self._group("ulysses"), self._group("ring")
            planned = _with_plan(denoisers, mode, "_cp_plan", parallel.tensor * parallel.ulysses)
            for name, model in planned.items():
                self._sequences[name] = SequenceSplit(model, mode, groups)
        if parallel.pipeline > 1:
            for name, model in skippable(denoisers).items():
                self._blocks[name] = BlockRange(model, self._group("pipeline"), device)
        if parallel.shard > 1:
            apply_fsdp(denoisers.values(), parallel.shard, device)
        if parallel.vae > 1:
            TileSplit(getattr(pipeline.pipe, "vae", None), parallel.vae)
        if SHARDING_MODES.intersection(parallel.modes):
            pipeline.pipe.to(device)

    def _group(self, *axes: str) -> ProcessGroup:
        """Return the group of the ranks that differ from this one only along these axes."""
        sizes = self._parallel.grid
        # The extra first axis has the ranks that only `hsdp` or `vae` adds. They split no forward.
        grid = np.arange(world().size).reshape(-1, *sizes.values())
        moved = np.moveaxis(grid, [1 + list(sizes).index(x) for x in axes], range(-len(axes), 0))
        partition = moved.reshape(-1, math.prod(sizes[axis] for axis in axes)).tolist()
        if str(partition) not in self._groups:
            self._groups[str(partition)] = ProcessGroup(partition)
        return self._groups[str(partition)]

    def intercept(self) -> None:
        """Make the denoisers' forwards run over the ranks. This is their outermost wrapper."""
        if self._parallel.modes == ["vae"]:
            return
        pipeline, hsdp = self._pipeline, self._parallel.shard > 1
        denoisers = [each for each in pipeline.shared if each.part == "denoiser"]
        for (name, model), denoiser in zip(pipeline.denoisers.items(), denoisers, strict=True):
            if hsdp:
                denoiser.forward = partial(resetting_fsdp, model, denoiser.forward)
            self._forwards[denoiser] = ParallelForward(
                denoiser=denoiser,
                inner=world() if hsdp else self._group("ring", "ulysses", "tensor"),
                data=self._group("rows"),
                sequence=self._sequences.get(name),
                blocks=self._blocks.get(name),
                is_changed=lambda: pipeline.state.is_swapped(),
            )

    def check(self, first: Run, merges: bool) -> list[Call]:
        """Refuse a mode that changes the output or has no effect. Return the calls that it checked.

        Call this once the warm-up has learnt which arguments are per-row, with its `first` run, and
        whether it `merges` requests. Rows are split only from here on."""
        if not self._forwards:
            return []
        splitting = [m for m in self._parallel.modes if m in ("data", "cfg", "ulysses", "ring")]
        if first.swapped_processors and splitting:
            raise ConfigError(
                f"parallel.{splitting[0]}: this pipeline's call swaps the model's attention "
                "processors, so its forwards cannot be split"
            )
        calls = first_calls(first.pipeline, first.arguments)
        if not calls and (unchecked := splitting or ["pipeline"] * bool(self._blocks)):
            raise ConfigError(
                f"parallel.{unchecked[0]}: cannot be checked, as this pipeline runs its forwards "
                "under autocast or with gradients"
            )
        rows, cfg = max((call.rows for call in calls), default=1), self._parallel.cfg
        if rows < cfg:
            raise ConfigError(
                f"parallel.cfg: needs {cfg} guidance branches in one forward, and a request's "
                f"forward has {rows} row{'s' * (rows > 1)}: this pipeline runs its branches one "
                "after another, or the warm-up example has no guidance. `data` splits any rows"
            )
        if rows < self._parallel.grid["rows"] and not merges:
            raise ConfigError(
                f"parallel.data: has no effect, as requests do not share a forward, and each has "
                f"only {rows} of the {self._parallel.grid['rows']} rows that it takes"
            )
        for call in calls:
            self._forwards[call.model].check(call)
        return calls


def _with_plan(denoisers: dict[str, Any], mode: str, plan: str, ways: int) -> dict[str, Any]:
    """Return the denoisers that have diffusers' `plan`, and whose heads must split `ways` ways.

    Those without the plan, as most ControlNets are, run whole on every rank."""
    found = {name: model for name, model in denoisers.items() if getattr(model, plan, None)}
    if not found:
        kinds = " or ".join(sorted({type(model).__name__ for model in denoisers.values()}))
        raise ConfigError(f"parallel.{mode}: diffusers has no `{plan}` for {kinds}")
    for model in found.values():
        if odd := [x.heads for x in model.modules() if getattr(x, "heads", 0) % ways]:
            raise ConfigError(
                f"parallel.{mode}: {type(model).__name__} has {odd[0]} attention heads, which "
                f"cannot be split {ways} ways"
            )
    return found
