"""The protocol's session object, and the settings of a live conversation that follow from it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from ...orchestrator.config.arguments import check_inputs
from ...orchestrator.results import Request
from ...orchestrator.session.detection.endpoints import TurnDetection
from ...orchestrator.session.live.settings import Settings
from ...stages.options.common import Count, Seed
from ...transport.values.copying import size_of
from ..call import Call
from ..errors import check_supported, invalid
from ..request.bodies import OpenAIBody, parse
from ..request.building import RequestBuilder
from ..request.items import chat_tool_choice, chat_tools
from ..request.limits import check_request
from ..routes.speech import Voice, put_voice
from .formats import Format

# There is no model of when a thought is complete, so `semantic_vad` waits this many milliseconds.
_SILENCE_BY_EAGERNESS = {"low": 1000, "medium": 500, "auto": 500, "high": 300}
_MERGED = ("audio", "input", "output")  # An update replaces any other field as a whole.
_READ_ONLY = ("id", "object", "expires_at")


class _Fields(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of the session object. An unknown field is refused."""


class Detection(_Fields, frozen=True):
    """`turn_detection`."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Annotated[int, Meta(ge=0, le=10_000)] = 300
    silence_duration_ms: Annotated[int, Meta(ge=0, le=60_000)] | None = None
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = None

    @property
    def silence_ms(self) -> int:
        given = self.silence_duration_ms
        return _SILENCE_BY_EAGERNESS[self.eagerness] if given is None else given

    def applied(self, converses: bool) -> TurnDetection:
        return TurnDetection(
            silence=self.silence_ms / 1000,
            threshold=self.threshold,
            padding=self.prefix_padding_ms / 1000,
            answer=self.create_response and converses,
            interrupt=self.interrupt_response,
        )


class Transcription(_Fields, frozen=True):
    """How the input is transcribed. The pipeline's transcriber stands for any `model`."""

    model: str | None = None
    language: str | None = None
    languages: Annotated[list[str], Meta(max_length=1)] = []
    prompt: str | None = None
    keywords: list[str] = []
    delay: str | None = None


class Input(_Fields, frozen=True):
    """The user's sound."""

    format: Format = Format()
    noise_reduction: dict[str, Any] | None = None
    transcription: Transcription | None = Transcription()
    turn_detection: Detection | None = Detection()


class Output(_Fields, frozen=True):
    """The answer's sound."""

    format: Format = Format()
    voice: str | Voice | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1


class Sound(_Fields, frozen=True):
    """`audio`."""

    input: Input = Input()
    output: Output = Output()


class Reasoning(_Fields, frozen=True):
    """`reasoning`."""

    effort: str | None = None


class SessionConfig(_Fields, frozen=True):
    """A session, as the client's updates have left it. `seed`, `inputs` and `params` are ours."""

    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] | None = None
    audio: Sound = Sound()
    max_output_tokens: Count | Literal["inf"] = "inf"
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] | dict[str, Any] = "auto"
    include: list[str] = []
    prompt: dict[str, Any] | None = None
    tracing: Any = None  # It is for OpenAI's dashboard, and cannot change an answer.
    seed: Seed | None = None
    inputs: dict[str, Any] = {}
    params: dict[str, dict[str, Any]] = {}


class Config:
    """The client's fields, checked against the pipeline. `warnings` name what is not applied."""

    def __init__(self, call: Call, fields: dict[str, Any]) -> None:
        self.fields, self._call = fields, call
        if size_of(fields) > (limit := int(call.observer.config.sessions.max_history)):
            raise invalid("session", f"it is over sessions.max_history, which is {limit} bytes")
        session = self.session = parse(_without_nulls(fields), SessionConfig)
        self.warnings: list[str] = []
        self._check()
        self.converses = session.type == "realtime"
        roles = call.observer.sessions.roles
        can_speak = self.converses and bool(roles.voice) and "speech" in call.service.targets
        modalities = session.output_modalities or ["audio" if can_speak else "text"]
        for kind in modalities:
            check_supported("output_modalities", kind, ["text"] + ["audio"] * can_speak, " here")
        self.speaks = "audio" in modalities
        given = session.audio.input.turn_detection
        detection = None if given is None else given.applied(self.converses)
        self.settings = Settings(self._request(), detection, self.speaks, session.instructions)

    def updated(self, changes: dict[str, Any]) -> "Config":
        changes = {name: value for name, value in changes.items() if name not in _READ_ONLY}
        return Config(self._call, _merged(self.fields, changes))

    def view(self) -> dict[str, Any]:
        """Return the session object, with the values that are in effect."""
        session, model = self.session, self._call.service.model
        input, output = session.audio.input, session.audio.output
        detection = input.turn_detection and {
            "type": "server_vad",
            "threshold": input.turn_detection.threshold,
            "prefix_padding_ms": input.turn_detection.prefix_padding_ms,
            "silence_duration_ms": input.turn_detection.silence_ms,
            "create_response": input.turn_detection.create_response,
            "interrupt_response": input.turn_detection.interrupt_response,
        }
        transcription = self.transcription and {
            "model": model,
            "language": self._language,
            "prompt": self.transcription.prompt,
        }
        audio: dict[str, Any] = {
            "input": {
                "format": input.format.view(),
                "noise_reduction": None,
                "transcription": transcription,
                "turn_detection": detection,
            }
        }
        view = {"type": session.type, "id": f"sess_{self._call.id}", "audio": audio}
        if not self.converses:
            return view | {"object": "realtime.transcription_session"}
        voice = msgspec.to_builtins(output.voice) or "default"
        audio["output"] = {"format": output.format.view(), "voice": voice, "speed": output.speed}
        names = ("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls")
        return view | {
            "object": "realtime.session",
            "model": model,
            "output_modalities": ["audio" if self.speaks else "text"],
            "truncation": "disabled" if session.truncation == "disabled" else "auto",
            "reasoning": structs.asdict(session.reasoning) if session.reasoning.effort else None,
            **{name: getattr(session, name) for name in names},
        }

    @property
    def transcription(self) -> Transcription | None:
        """The settings of the transcripts that the client is told, or None if it is told none."""
        is_served = "transcriptions" in self._call.service.targets
        return self.session.audio.input.transcription if is_served else None

    @property
    def _language(self) -> str | None:
        given = self.transcription or Transcription()
        return given.language or next(iter(given.languages), None)

    def _check(self) -> None:
        session, service, input = self.session, self._call.service, self.session.audio.input
        if session.model and not service.answers_to(session.model):
            other = self._call.server.find(session.model).model
            raise invalid("model", f"this session is with {service.model!r}; connect to {other!r}")
        service.target("chat" if session.type == "realtime" else "transcriptions")
        if session.prompt:
            raise invalid("prompt", "the server stores no prompts; give `instructions`")
        for name in session.include:
            check_supported("include", name, ())
        given = input.transcription or Transcription()
        unused = {
            "noise_reduction: the sound is not filtered": input.noise_reduction,
            "idle_timeout_ms: silence starts no answer": (
                input.turn_detection or Detection()
            ).idle_timeout_ms,
            "keywords: the transcriber takes none; use `prompt`": given.keywords,
            "delay: a turn is transcribed as soon as it pauses": given.delay,
            "truncation: the oldest turns go as with `auto`": isinstance(session.truncation, dict),
        }
        self.warnings += [warning for warning, value in unused.items() if value]

    def _request(self) -> Request:
        """Put the session's fields where the stages read them."""
        session, targets, observer = self.session, self._call.service.targets, self._call.observer
        check_inputs(observer.config, session.inputs)
        inputs, params = dict(session.inputs), session.params
        families = [(["transcriptions"], self._put_hearing)] if self.transcription else []
        if self.converses:
            families.append((["chat", "speech"] if self.speaks else ["chat"], self._put_answering))
        for routes, put in families:
            body = OpenAIBody(params=params)
            put(builder := RequestBuilder(observer, body, *(targets[route] for route in routes)))
            inputs, params = inputs | builder.inputs, builder.params
        request = Request(inputs, session.seed, params)
        observer.sessions.roles.check_params(params)
        check_request(observer, observer.config, request)
        return request

    def _put_hearing(self, builder: RequestBuilder) -> None:
        prompt = self.transcription and self.transcription.prompt
        for name, value in (("language", self._language), ("prompt", prompt)):
            if builder.declares(name):
                builder.put(name, value or None)
            elif value:
                self.warnings.append(f"{name}: stage {builder.stage!r} takes none")

    def _put_answering(self, builder: RequestBuilder) -> None:
        session = self.session
        if session.max_output_tokens != "inf":
            builder.put("max_tokens", session.max_output_tokens, "max_output_tokens")
        builder.put("reasoning_effort", session.reasoning.effort, "reasoning.effort")
        if session.truncation == "disabled" and builder.declares("fit_history"):
            builder.put("fit_history", False)
        tools, choice = chat_tools(session.tools), chat_tool_choice(session.tool_choice)
        offer = structs.replace(session, tools=tools, tool_choice=choice)
        builder.put_tools(offer, self.warnings.append)
        if builder.declares("allow_partial"):  # The response then ends as `incomplete`.
            builder.put_default("allow_partial", True)
        if self.speaks:
            put_voice(builder, session.audio.output.voice)
            speed = session.audio.output.speed
            builder.at(builder.stages[-1]).put("speed", None if speed == 1 else speed)


def _merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = fields | changes
    for name in _MERGED:
        if isinstance(old := fields.get(name), dict) and isinstance(new := changes.get(name), dict):
            merged[name] = _merged(old, new)
    return merged


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls, which mean the default. Keep those that turn off one of the `switches`."""
    switches, nested = ("transcription", "turn_detection"), (*_MERGED, "format", "reasoning")
    return {
        name: _without_nulls(value)
        if name in nested + switches and isinstance(value, dict)
        else value
        for name, value in fields.items()
        if value is not None or name in switches
    }
