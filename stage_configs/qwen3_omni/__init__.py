"""Qwen3-Omni as three stage types. They are Qwen2.5-Omni's, apart from what is here."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from .. import qwen_omni as shared

Frame = list[Annotated[int, Meta(ge=0)]]  # One code from each codebook.


class ThinkerRequest(shared.ThinkerRequest, frozen=True):
    """The thinker's inputs and parameters."""

    speaker: str = "Ethan"


class TalkerRequest(shared.TalkerRequest, frozen=True):
    """The talker's inputs and parameters."""

    top_k: shared.TopK = 50
    top_p: shared.TopP = 1.0


class Code2WavRequest(Struct, frozen=True):
    """Code-to-wave's input."""

    codes: list[Frame] = []


class TalkerOutput(Struct, frozen=True):
    """The speech codes."""

    codes: list[Frame]
    finish_reason: Literal["stop", "length"]
    speaker: str
    seed: int


class ThinkerOptions(shared.ThinkerOptions, frozen=True, kw_only=True, tag="qwen3_omni_thinker"):
    """The stage that reads the prompt and writes the answer."""

    engine: ClassVar = f"{__name__}.engines:Thinker"
    request_type: ClassVar = ThinkerRequest


class TalkerOptions(shared.SubmodelOptions, frozen=True, kw_only=True, tag="qwen3_omni_talker"):
    """The stage that turns the thinker's thoughts into speech codes."""

    engine: ClassVar = f"{__name__}.engines:Talker"
    request_type: ClassVar = TalkerRequest
    required: ClassVar = frozenset({"thoughts"})
    output_type: ClassVar = TalkerOutput
    takes_streams: ClassVar = True


class Code2WavOptions(shared.SubmodelOptions, frozen=True, kw_only=True, tag="qwen3_omni_code2wav"):
    """The stage that turns speech codes into sound."""

    engine: ClassVar = f"{__name__}.engines:Code2Wav"
    request_type: ClassVar = Code2WavRequest
    required: ClassVar = frozenset({"codes"})
    output_type: ClassVar = shared.Token2WavOutput
    seeded: ClassVar = False
