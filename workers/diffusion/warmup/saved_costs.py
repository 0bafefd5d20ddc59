"""Keeps the timings of batch sizes on disk, because taking them is most of a warm-up."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import diffusers
import msgspec
import torch

from ....stages.cpus import usable_cpus
from ....stages.types.diffusion import DiffusionOptions
from ...checkpoints import pins
from ...model.cache_folder import cache_folder
from ..merge import Call

Costs = dict[int, float]  # Seconds per request, by the number of requests in the batch.
KEEP_S = 7 * 24 * 3600  # Then a stage measures again, in case its GPU was shared that time.


class SavedCosts:
    """The timings of one kind of call, for a stage with these options and weights on this machine.

    A file that cannot be read or written is no error: the stage then measures at each start."""

    def __init__(self, options: DiffusionOptions, device: torch.device, call: Call) -> None:
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        cpu = torch.cpu.get_capabilities(), usable_cpus(), torch.get_num_threads()
        machine = name_of(device), cpu, torch.__version__, diffusers.__version__
        stage = options.of_process(), sorted(pins.current().items())
        work = call.model.name, call.model.part, call.rows, call.row_size
        self._name = hashlib.sha256(ascii((machine, stage, work)).encode()).hexdigest()[:32]
        self._usable = options.rank_count == 1  # Ranks must all measure, or none.

    def read(self) -> Costs:
        """Return the timings, or none if they must be taken."""
        with suppress(OSError, RuntimeError, msgspec.DecodeError):
            if self._usable and not _has_expired(path := timings_folder() / self._name):
                costs = msgspec.json.decode(path.read_bytes(), type=Costs)
                return costs if 1 in costs else {}
        return {}

    def write(self, costs: Costs) -> None:
        if not self._usable:
            return
        with suppress(OSError, RuntimeError):
            (folder := timings_folder()).mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(msgspec.json.encode(costs))
            os.replace(file.name, folder / self._name)  # Replicas may start together.
            for old in filter(_has_expired, folder.iterdir()):
                old.unlink()


def timings_folder() -> Path:
    return cache_folder() / "batch-sizes"


def _has_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > KEEP_S
