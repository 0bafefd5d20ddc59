"""Applies a stage's `parallel` to its pipeline, and checks the outcome on the warm-up example."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ....stages.options.parallel import DiffusionParallel
from ....transport.errors import ConfigError
from ...ranks.process_group import ProcessGroup, world
from ..cache.stock import skippable
from ..merge import Call, Denoiser
from ..pipeline import Pipeline, denoisers_of
from ..run import Run
from ..warmup.trial import first_calls
from . import sharding
from .blocks import Relay
from .forward import Spread
from .sequence import SequenceSplit
from .tiles import spread_tiles


class Plan:
    def __init__(self, parallel: DiffusionParallel, device: torch.device) -> None:
        self._parallel = parallel
        self._device = device
        self._axes = list(parallel.grid)
        # Ranks that `hsdp` or `vae` alone has made all run the whole of each forward.
        self._grid = np.arange(dist.get_world_size()).reshape(-1, *parallel.grid.values())
        self._teams: dict[str, ProcessGroup] = {str([world().members]): world()}
        self._relays: dict[str, Relay] = {}
        self._sequences: dict[str, SequenceSplit] = {}
        self._spreads: dict[Denoiser, Spread] = {}
        self.least_rows = parallel.grid["rows"]  # that keep all ranks at work
        self.shards = bool({"tensor", "pipeline", "hsdp"}.intersection(parallel.modes))

    def _team(self, *axes: str) -> ProcessGroup:
        """The ranks that differ from this one along these axes alone."""
        places = [1 + self._axes.index(axis) for axis in axes]
        moved = np.moveaxis(self._grid, places, range(-len(axes), 0))
        partition = moved.reshape(-1, int(np.prod(moved.shape[-len(axes) :]))).tolist()
        if str(partition) not in self._teams:
            self._teams[str(partition)] = ProcessGroup(partition)
        return self._teams[str(partition)]

    def apply(self, pipe: Any) -> None:
        """Before the weights go to the device, which may have no room for all of them."""
        parallel, denoisers = self._parallel, denoisers_of(pipe)
        if not denoisers and (modes := [mode for mode in parallel.modes if mode != "vae"]):
            raise ConfigError(f"parallel.{modes[0]}: none of its components takes a timestep")
        if parallel.tensor > 1:
            for model in _planned(denoisers, "tensor", "_tp_plan").values():
                _check_heads(model, "tensor", parallel.tensor)
                sharding.by_tensor(model, self._team("tensor"))
        if parallel.ulysses * parallel.ring > 1:
            mode = "ulysses" if parallel.ulysses > 1 else "ring"
            teams = self._team("ring", "ulysses"), self._team("ulysses"), self._team("ring")
            for name, model in _planned(denoisers, mode, "_cp_plan").items():
                _check_heads(model, mode, parallel.tensor * parallel.ulysses)
                self._sequences[name] = SequenceSplit(model, mode, *teams)
        if parallel.pipeline > 1:
            for name, model in skippable(denoisers).items():
                self._relays[name] = Relay(model, self._team("pipeline"), self._device)
        if parallel.shard > 1:
            sharding.fully(denoisers.values(), parallel.shard, self._device)
        if parallel.vae > 1:
            spread_tiles(getattr(pipe, "vae", None), world(), parallel.vae)
        if self.shards:
            pipe.to(self._device)

    def intercept(self, pipeline: Pipeline, denoisers: list[Denoiser]) -> None:
        if self._parallel.modes == ["vae"]:
            return
        hsdp = self._parallel.shard > 1
        close = world() if hsdp else self._team("ring", "ulysses", "tensor")
        for (name, model), denoiser in zip(pipeline.denoisers.items(), denoisers, strict=True):
            if hsdp:
                denoiser.forward = functools.partial(sharding.resetting, model, denoiser.forward)
            parts = self._sequences.get(name), self._relays.get(name), pipeline.is_changed
            self._spreads[denoiser] = Spread(denoiser, close, self._team("rows"), *parts)

    def check(self, first: Run, merges: bool) -> list[Call]:
        """Once the warm-up has learnt which arguments are per row. Rows are split from here on.

        Returns the example's first calls, if it had any to check."""
        if not self._spreads:
            return []
        splitting = [m for m in self._parallel.modes if m in ("data", "cfg", "ulysses", "ring")]
        if first.changed_the_model and splitting:
            raise ConfigError(
                f"parallel.{splitting[0]}: this pipeline's call swaps the model's attention "
                "processors, so its forwards cannot be split"
            )
        pipeline = first.pipeline
        calls = first_calls(pipeline, first.arguments)
        if not calls and (unchecked := splitting or ["pipeline"] * bool(self._relays)):
            raise ConfigError(
                f"parallel.{unchecked[0]}: cannot be checked, as this pipeline runs its forwards "
                "under autocast or with gradients"
            )
        self._check_rows(calls, merges)
        for call in calls:
            self._spreads[call.denoiser].check(call)
        return calls

    def _check_rows(self, calls: list[Call], merges: bool) -> None:
        rows, cfg = max((call.rows for call in calls), default=1), self._parallel.cfg
        if rows < cfg:
            raise ConfigError(
                f"parallel.cfg: needs {cfg} guidance branches in one forward, and a request's "
                f"forward has {rows} row{'s' * (rows > 1)}: this pipeline runs its branches one "
                "after another, or the warm-up example has no guidance. `data` splits any rows"
            )
        if rows < self.least_rows and not merges:
            raise ConfigError(
                f"parallel.data: has no effect, as requests do not share a forward, and each has "
                f"only {rows} of the {self.least_rows} rows that it takes"
            )


def _planned(denoisers: dict[str, Any], mode: str, plan: str) -> dict[str, Any]:
    """Those without a plan, as most ControlNets are, run whole on every rank."""
    if found := {name: model for name, model in denoisers.items() if getattr(model, plan, None)}:
        return found
    kinds = " or ".join(sorted({type(model).__name__ for model in denoisers.values()}))
    raise ConfigError(f"parallel.{mode}: diffusers has no `{plan}` for {kinds}")


def _check_heads(model: Any, mode: str, ways: int) -> None:
    for heads in {layer.heads for layer in model.modules() if hasattr(layer, "heads")}:
        if heads % ways:
            raise ConfigError(
                f"parallel.{mode}: {type(model).__name__} has {heads} attention heads, which "
                f"cannot be split {ways} ways"
            )
