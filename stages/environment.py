"""The environment variables of one replica's process."""

import os

from ..transport.errors import ConfigError
from .cpus import usable_cpus
from .options import ModelOptions, StageOptions

VISIBLE = "CUDA_VISIBLE_DEVICES"


def environment(options: StageOptions) -> dict[str, str]:
    """What to set over the parent's. Raises ConfigError for a GPU that is not the pipeline's."""
    env = {key: str(value) for key, value in options.env.items()}
    env.setdefault("OMP_NUM_THREADS", str(options.threads or usable_cpus()))
    visible = env.get(VISIBLE, os.environ.get(VISIBLE))
    if options.devices is not None:
        indices = [options.devices] if isinstance(options.devices, int) else options.devices
        visible = env[VISIBLE] = ",".join(_physical("devices", i, visible) for i in indices)
    if isinstance(options, ModelOptions) and visible:
        index = str(options.device).removeprefix("cuda:")
        if index.isdecimal():
            _physical("device", int(index), visible)
    return env


def _physical(option: str, index: int, visible: str | None) -> str:
    if visible is None:
        return str(index)
    names = visible.replace(",", " ").split()
    if index >= len(names):
        raise ConfigError(
            f"{option}: {index} was asked for, and {VISIBLE}={visible} has {len(names)}, "
            "counted from 0"
        )
    return names[index]
