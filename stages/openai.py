"""The options of a stage that calls an OpenAI-compatible server."""

from .options import StageOptions


class OpenAIOptions(StageOptions, frozen=True, kw_only=True, tag="openai"):
    pass
