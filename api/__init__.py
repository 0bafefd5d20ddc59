"""An async orchestrator for multi-stage generative pipelines, batched at every step."""

from typing import TYPE_CHECKING, Any

from .orchestrator.config.document import PipelineConfig
from .orchestrator.orchestrator import Orchestrator
from .orchestrator.results import (
    CallDone,
    Failure,
    ItemDone,
    PipelineSwap,
    Rank,
    ReplicaHealth,
    Request,
    Result,
    SleepAck,
    WeightUpdate,
)
from .orchestrator.session.detection.endpoints import TurnDetection
from .orchestrator.session.live.events import (
    AnswerAudio,
    AnswerDone,
    AnswerStarted,
    AnswerText,
    SpeechStarted,
    SpeechStopped,
    Transcript,
)
from .orchestrator.session.live.live import Live
from .orchestrator.session.session import Session
from .orchestrator.session.sync import SyncLive, SyncSession
from .orchestrator.sync import SyncOrchestrator
from .stages.extension import WorkerExtension, rpc_method
from .stages.options.edges import Condition, Edge
from .stages.options.lora import Lora
from .stages.types.diffusion import DiffusionOptions, DiffusionOutput, Trajectory
from .stages.types.embedding import EmbeddingOptions, EmbeddingOutput, RerankOptions, RerankOutput
from .stages.types.function import FunctionOptions, FunctionOutput, StageHandle
from .stages.types.openai import OpenAIOptions, OpenAIOutput
from .stages.types.task import TaskOptions, TaskOutput
from .stages.types.text import TextOptions, TextOutput, Usage
from .stages.types.tools import ToolCall
from .transport.errors import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    Overloaded,
    PromptTooLong,
    StageAsleep,
    StageDied,
    StageError,
)
from .transport.messages import Chunk, Preview, Progress, StageDone, StageStats, TextDelta
from .transport.values.audio import Audio

if TYPE_CHECKING:
    from .server.app import create_app

__all__ = [
    "Aborted",
    "AnswerAudio",
    "AnswerDone",
    "AnswerStarted",
    "AnswerText",
    "Audio",
    "CallDone",
    "Chunk",
    "Condition",
    "ConfigError",
    "DeadlineExceeded",
    "DiffusionOptions",
    "DiffusionOutput",
    "Edge",
    "EmbeddingOptions",
    "EmbeddingOutput",
    "Failure",
    "FunctionOptions",
    "FunctionOutput",
    "InvalidRequest",
    "ItemDone",
    "Live",
    "Lora",
    "OmniError",
    "OpenAIOptions",
    "OpenAIOutput",
    "Orchestrator",
    "Overloaded",
    "PipelineConfig",
    "PipelineSwap",
    "Preview",
    "Progress",
    "PromptTooLong",
    "Rank",
    "ReplicaHealth",
    "Request",
    "RerankOptions",
    "RerankOutput",
    "Result",
    "Session",
    "SleepAck",
    "SpeechStarted",
    "SpeechStopped",
    "StageAsleep",
    "StageDied",
    "StageDone",
    "StageError",
    "StageHandle",
    "StageStats",
    "SyncLive",
    "SyncOrchestrator",
    "SyncSession",
    "TaskOptions",
    "TaskOutput",
    "TextDelta",
    "TextOptions",
    "TextOutput",
    "ToolCall",
    "Trajectory",
    "Transcript",
    "TurnDetection",
    "Usage",
    "WeightUpdate",
    "WorkerExtension",
    "create_app",
    "rpc_method",
]


if not TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

    def __getattr__(name: str) -> Any:
        """Import the web framework only for a program that serves."""
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .server.app import create_app

        return create_app
