"""What a new stage type is written against. Importing it loads no model library."""

from .stages.options import StageOptions
from .transport.messages import Ready, Signature
from .workers.engine import Engine, Job
from .workers.scheduler import Limits, Need

__all__ = ["Engine", "Job", "Limits", "Need", "Ready", "Signature", "StageOptions"]
