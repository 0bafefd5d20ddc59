"""The classes of the options that nest inside a config, for a config that is written in Python.

`omnistage` itself has `PipelineConfig`, a class for each stage type, `Edge` and `Condition`."""

from .stages.options.common import Placement
from .stages.options.launch import Resources
from .stages.options.parallel import DiffusionParallel, Hsdp, TextParallel
from .stages.options.serving import Route, Routes, ServeOptions
from .stages.options.sessions import SessionOptions
from .stages.types.diffusion_acceleration import (
    AttentionOptions,
    DBCache,
    FirstBlockCache,
    MagCache,
    TaylorSeerCache,
    TeaCache,
)
from .stages.types.diffusion_loading import Component

__all__ = [
    "AttentionOptions",
    "Component",
    "DBCache",
    "DiffusionParallel",
    "FirstBlockCache",
    "Hsdp",
    "MagCache",
    "Placement",
    "Resources",
    "Route",
    "Routes",
    "ServeOptions",
    "SessionOptions",
    "TaylorSeerCache",
    "TeaCache",
    "TextParallel",
]
