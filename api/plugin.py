"""What a new stage type is written against. Importing it loads no model library."""

import importlib
from typing import TYPE_CHECKING, Any

from .stages.convert import convert
from .stages.media import as_seen
from .stages.options import Count, ModelOptions, Seed, StageOptions
from .transport.messages import Ready, Signature
from .workers.engine import Engine, Job
from .workers.finite import require_finite
from .workers.inlet import Inlet
from .workers.scheduler import Limits, Need

if TYPE_CHECKING:
    from .workers.decoder import Context, Decoder, Reading
    from .workers.model import LOADING, ModelEngine, weight_bytes
    from .workers.text.answer import Detokenizer
    from .workers.turns import Turns

# These are imported on first use, as they may load torch: name them only in an engine's file.
_FOR_MODELS = {
    "decoder": ("Context", "Decoder", "Reading"),
    "model": ("LOADING", "ModelEngine", "weight_bytes"),
    "text.answer": ("Detokenizer",),
    "turns": ("Turns",),
}

__all__ = [
    "LOADING",
    "Context",
    "Count",
    "Decoder",
    "Detokenizer",
    "Engine",
    "Inlet",
    "Job",
    "Limits",
    "ModelEngine",
    "ModelOptions",
    "Need",
    "Reading",
    "Ready",
    "Seed",
    "Signature",
    "StageOptions",
    "Turns",
    "as_seen",
    "convert",
    "require_finite",
    "weight_bytes",
]


def __getattr__(name: str) -> Any:
    for module, names in _FOR_MODELS.items():
        if name in names:
            return getattr(importlib.import_module(f".workers.{module}", __package__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
