"""Works out the environment variables of a worker's process: its threads and its GPUs."""

import os

from ...transport.errors import ConfigError
from ..cpus import usable_cpus
from ..options.common import ModelOptions, StageOptions

VISIBLE = "CUDA_VISIBLE_DEVICES"
NODE = "OMNISTAGE_NODE_ADDRESS"  # Where other ranks reach this one, if not on loopback.
# By default glibc gives activations and caches back to the kernel, and faults them in again.
_KEEP_THE_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TOP_PAD_": str(2**30)}
# By default an OpenMP thread spins for 300,000 turns while it waits for another. If other work has
# put both on one core, each operator loses that time. A lower count costs an idle machine more.
_SPIN_COUNT = 10_000


def environment(options: StageOptions, rank: int = 0) -> dict[str, str]:
    """Return the variables to set over the parent's.

    Raises ConfigError if the options ask for a GPU that is hidden from the pipeline."""
    env = {key: str(value) for key, value in options.env.items()}
    env.setdefault("OMP_NUM_THREADS", str(options.threads or usable_cpus()))
    if not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & {*env, *os.environ}:
        env["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    if options.makes_media or options.keeps_heap:
        env = {key: value for key, value in _KEEP_THE_HEAP.items() if key not in os.environ} | env
    if options.rank_count > 1:
        env["LOCAL_RANK"] = str(rank)  # The rank's device, among those that it sees.
        if isinstance(options, ModelOptions) and options.device == "cpu":
            return env | {VISIBLE: ""}  # Or transformers would shard the model over any GPUs.
    visible = env.get(VISIBLE, os.environ.get(VISIBLE))
    if options.devices is not None:
        indices = [options.devices] if isinstance(options.devices, int) else options.devices
        visible = env[VISIBLE] = ",".join(_gpu_name("devices", i, visible) for i in indices)
    if isinstance(options, ModelOptions) and visible:
        index = str(options.device).removeprefix("cuda:")
        if index.isdecimal():
            _gpu_name("device", int(index), visible)
    return env


def _gpu_name(option: str, index: int, visible: str | None) -> str:
    """Return the name that CUDA knows the GPU by, given its index among the `visible` ones."""
    if visible is None:
        return str(index)
    names = visible.replace(",", " ").split()
    if index >= len(names):
        raise ConfigError(
            f"{option}: {index} was asked for, and {VISIBLE}={visible} has {len(names)}, "
            "counted from 0"
        )
    return names[index]
