"""An async orchestrator for multi-stage generative pipelines, batched at every step."""

from .orchestrator.orchestrator import Orchestrator
from .orchestrator.results import (
    Failure,
    ItemDone,
    PipelineSwap,
    Rank,
    ReplicaHealth,
    Request,
    Result,
    SleepAck,
    StageDone,
    WeightUpdate,
)
from .orchestrator.sync import SyncOrchestrator
from .stages.diffusion import DiffusionOutput, Trajectory
from .stages.extension import WorkerExtension, rpc_method
from .stages.function import FunctionOutput
from .stages.lora import Lora
from .stages.openai import OpenAIOutput
from .stages.task import TaskOutput
from .stages.text import TextOutput, Usage
from .transport.audio import Audio
from .transport.errors import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    StageAsleep,
    StageDied,
    StageError,
)
from .transport.messages import Chunk, Preview, Progress, StageStats, TextDelta

__all__ = [
    "Aborted",
    "Audio",
    "Chunk",
    "ConfigError",
    "DeadlineExceeded",
    "DiffusionOutput",
    "Failure",
    "FunctionOutput",
    "InvalidRequest",
    "ItemDone",
    "Lora",
    "OmniError",
    "OpenAIOutput",
    "Orchestrator",
    "Overloaded",
    "PipelineSwap",
    "Preview",
    "Progress",
    "Rank",
    "ReplicaHealth",
    "Request",
    "Result",
    "SleepAck",
    "StageAsleep",
    "StageDied",
    "StageDone",
    "StageError",
    "StageStats",
    "SyncOrchestrator",
    "TaskOutput",
    "TextDelta",
    "TextOutput",
    "Trajectory",
    "Usage",
    "WeightUpdate",
    "WorkerExtension",
    "rpc_method",
]
