"""An async orchestrator for multi-stage generative pipelines, batched at every step."""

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
    StageDone,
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
from .orchestrator.sync import SyncOrchestrator
from .stages.extension import WorkerExtension, rpc_method
from .stages.options.lora import Lora
from .stages.types.diffusion import DiffusionOutput, Trajectory
from .stages.types.embedding import EmbeddingOutput, RerankOutput
from .stages.types.function import FunctionOutput, StageHandle
from .stages.types.openai import OpenAIOutput
from .stages.types.task import TaskOutput
from .stages.types.text import TextOutput, Usage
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
from .transport.messages import Chunk, Preview, Progress, StageStats, TextDelta
from .transport.values.audio import Audio

__all__ = [
    "Aborted",
    "AnswerAudio",
    "AnswerDone",
    "AnswerStarted",
    "AnswerText",
    "Audio",
    "CallDone",
    "Chunk",
    "ConfigError",
    "DeadlineExceeded",
    "DiffusionOutput",
    "EmbeddingOutput",
    "Failure",
    "FunctionOutput",
    "InvalidRequest",
    "ItemDone",
    "Live",
    "Lora",
    "OmniError",
    "OpenAIOutput",
    "Orchestrator",
    "Overloaded",
    "PipelineSwap",
    "Preview",
    "Progress",
    "PromptTooLong",
    "Rank",
    "ReplicaHealth",
    "Request",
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
    "SyncOrchestrator",
    "TaskOutput",
    "TextDelta",
    "TextOutput",
    "ToolCall",
    "Trajectory",
    "Transcript",
    "TurnDetection",
    "Usage",
    "WeightUpdate",
    "WorkerExtension",
    "rpc_method",
]
