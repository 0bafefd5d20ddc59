"""Qwen2.5-Omni as three stage types, written against `omnistage.plugin` alone.

This file has their options, parameters and outputs, and must not import torch. The engines are in
`thinker.py`, `talker.py` and `token2wav.py`, in the order in which a request passes them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from omnistage import Audio, ConfigError, InvalidRequest, TextOutput, Usage
from omnistage.plugin import Count, ModelOptions, Seed, Signature, check_quantization, convert

Temperature = Annotated[float, Meta(ge=0, le=100)]
TopK = Annotated[int, Meta(ge=0)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(gt=0, le=100)]

# The defaults below are those of the whole model's `generate`.


class ThinkerRequest(Struct, frozen=True):
    """The thinker's inputs and parameters."""

    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    history: list[dict[str, Any]] | None = None
    audio: Any = None
    image: Any = None
    images: Any = None
    video: Any = None
    video_fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    speaker: str = "Chelsie"
    max_tokens: Count = 1024
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: Penalty = 1.0
    seed: Seed = 0


class TalkerRequest(Struct, frozen=True):
    """The talker's inputs and parameters."""

    thoughts: Any = None
    max_tokens: Count = 4096
    temperature: Temperature = 0.9
    top_k: TopK = 40
    top_p: TopP = 0.8
    repetition_penalty: Penalty = 1.05
    seed: Seed = 0


class Token2WavRequest(Struct, frozen=True):
    """Token-to-wave's inputs and parameters."""

    codes: list[Annotated[int, Meta(ge=0)]] = []
    speaker: str = "Chelsie"
    random_state: bytes | None = None
    seed: Seed | None = None
    num_steps: Annotated[int, Meta(ge=2, le=1000)] = 10
    guidance_scale: Annotated[float, Meta(ge=0, le=100)] = 0.5
    sway_coefficient: Annotated[float, Meta(ge=-10, le=10)] = -1.0


class ThinkerOutput(TextOutput, frozen=True):
    """The answer's text, and the hidden states that the talker speaks from."""

    thoughts: list[dict[str, Any]] = []  # See thinker.py.


class TalkerOutput(Struct, frozen=True):
    """The speech codes, and what token-to-wave needs to voice them."""

    codes: list[int]
    finish_reason: Literal["stop", "length"]
    speaker: str
    seed: int
    random_state: bytes


class Token2WavOutput(Struct, frozen=True):
    """The speech."""

    audio: Audio


class SubmodelOptions(ModelOptions, frozen=True, kw_only=True):
    """The options that all three stages share. `request_type` lists a stage's arguments."""

    request_type: ClassVar[Any]
    required: ClassVar[frozenset[str]] = frozenset()

    quantization: str | dict[str, Any] | None = None

    def resolved(self, folder: Path) -> Self:
        check_quantization(self.quantization, self.load_kwargs)
        for field in structs.fields(self):
            if "lora" in field.name and getattr(self, field.name) != field.default:
                raise ConfigError(f"{field.name}: an omni model's stages take no adapters")
        return super().resolved(folder)

    def signature(self) -> Signature:
        return Signature(frozenset(self.request_type.__struct_fields__), self.required)

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return convert(given, self.request_type, InvalidRequest)

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)


class ThinkerOptions(SubmodelOptions, frozen=True, kw_only=True, tag="qwen_omni_thinker"):
    """The stage that reads the prompt and writes the answer."""

    engine: ClassVar = f"{__name__}.thinker:Thinker"
    request_type: ClassVar = ThinkerRequest
    output_type: ClassVar = ThinkerOutput
    streams_chunks: ClassVar = "thoughts"

    system: str | None = None

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        if {"prompt", "messages", "audio", "image", "images", "video"}.isdisjoint(names):
            raise InvalidRequest("missing 'prompt', 'messages', 'audio', 'images' or 'video'")

    def output(self, fields: dict[str, Any]) -> ThinkerOutput:
        return ThinkerOutput(usage=Usage(**fields.pop("usage")), **fields)


class TalkerOptions(SubmodelOptions, frozen=True, kw_only=True, tag="qwen_omni_talker"):
    """The stage that turns the thinker's thoughts into speech codes."""

    engine: ClassVar = f"{__name__}.talker:Talker"
    request_type: ClassVar = TalkerRequest
    required: ClassVar = frozenset({"thoughts"})
    output_type: ClassVar = TalkerOutput
    takes_streams: ClassVar = True

    as_padded: bool = True  # False leaves out the start codes. See talker.py.


class Token2WavOptions(SubmodelOptions, frozen=True, kw_only=True, tag="qwen_omni_token2wav"):
    """The stage that turns speech codes into sound."""

    engine: ClassVar = f"{__name__}.token2wav:Token2Wav"
    request_type: ClassVar = Token2WavRequest
    required: ClassVar = frozenset({"codes"})
    output_type: ClassVar = Token2WavOutput
    seeded: ClassVar = False  # Its noise continues the talker's draws, as in `generate`.

    def resolved(self, folder: Path) -> Self:
        if self.dtype not in (None, "float32"):
            raise ConfigError("dtype: token-to-wave works only in float32")
        return structs.replace(super().resolved(folder), dtype="float32")
