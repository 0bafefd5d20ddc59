"""An async orchestrator for multi-stage generative pipelines, batched at every step."""

from .orchestrator.orchestrator import Orchestrator
from .orchestrator.results import Failure, Rank, ReplicaHealth, Request, Result, StageDone
from .orchestrator.sync import SyncOrchestrator
from .stages.diffusion import DiffusionOutput, Trajectory
from .stages.function import FunctionOutput
from .stages.text import TextOutput, Usage
from .transport.errors import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    StageDied,
    StageError,
)
from .transport.messages import Chunk, Preview, Progress, StageStats, TextDelta

__all__ = [
    "Aborted",
    "Chunk",
    "ConfigError",
    "DeadlineExceeded",
    "DiffusionOutput",
    "Failure",
    "FunctionOutput",
    "InvalidRequest",
    "OmniError",
    "Orchestrator",
    "Overloaded",
    "Preview",
    "Progress",
    "Rank",
    "ReplicaHealth",
    "Request",
    "Result",
    "StageDied",
    "StageDone",
    "StageError",
    "StageStats",
    "SyncOrchestrator",
    "TextDelta",
    "TextOutput",
    "Trajectory",
    "Usage",
]
