"""The public API for writing a stage type. Importing this module loads no model library."""

import importlib
from typing import TYPE_CHECKING, Any

from .orchestrator.request.markup import strip_markup
from .orchestrator.request.sentences import split_sentences
from .stages.options.common import Count, ModelOptions, Seed, StageOptions
from .stages.options.convert import convert
from .stages.options.outputs import MediaOutput
from .stages.options.quantization import check_quantization
from .transport.messages import Ready, Signature
from .transport.values.media import as_seen
from .workers.runtime.engine import Engine, Job
from .workers.runtime.finite import require_finite
from .workers.runtime.inlet import Inlet
from .workers.runtime.scheduler import Limits, Need
from .workers.text.output.detokenizer import Detokenizer

if TYPE_CHECKING:
    from .workers.model.engine import LOADING, ModelEngine, weight_bytes
    from .workers.model.merged.engine import GenerateEngine, Generation
    from .workers.model.merged.steps import Observer
    from .workers.model.packed.decoder import Context, Decoder, Reading
    from .workers.model.parking import Turns
    from .workers.model.quantize import Quantizer
    from .workers.task.prompts import PromptEncoder

# These names load torch, so they are imported on first use. Use them only in an engine's file.
_FOR_MODELS = {
    "model.packed.decoder": ("Context", "Decoder", "Reading"),
    "model.engine": ("LOADING", "ModelEngine", "weight_bytes"),
    "model.merged.engine": ("GenerateEngine", "Generation"),
    "model.merged.steps": ("Observer",),
    "model.parking": ("Turns",),
    "model.quantize": ("Quantizer",),
    "task.prompts": ("PromptEncoder",),
}

__all__ = [
    "LOADING",
    "Context",
    "Count",
    "Decoder",
    "Detokenizer",
    "Engine",
    "GenerateEngine",
    "Generation",
    "Inlet",
    "Job",
    "Limits",
    "MediaOutput",
    "ModelEngine",
    "ModelOptions",
    "Need",
    "Observer",
    "PromptEncoder",
    "Quantizer",
    "Reading",
    "Ready",
    "Seed",
    "Signature",
    "StageOptions",
    "Turns",
    "as_seen",
    "check_quantization",
    "convert",
    "require_finite",
    "split_sentences",
    "strip_markup",
    "weight_bytes",
]


def __getattr__(name: str) -> Any:
    for module, names in _FOR_MODELS.items():
        if name in names:
            return getattr(importlib.import_module(f".workers.{module}", __package__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
