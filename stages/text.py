"""The text stage's options, parameters and output."""

from collections.abc import Collection, Mapping
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from ..transport.errors import ConfigError, InvalidRequest
from ..transport.messages import Signature
from .convert import convert
from .lora import Choice
from .options import Count, ModelOptions, Seed, Size, size_in_bytes

DEFAULT_MAX_TOKENS = 256
Words = Annotated[str, Meta(min_length=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class TextRequest(Struct, frozen=True):
    """A text stage's inputs and parameters. None follows the model's generation config."""

    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    raw: bool = False
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int | str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: Words | list[Words] | None = None
    choices: list[Words] | dict[Words, str] | None = None
    ignore_eos: bool = False
    seed: Seed | None = None
    lora: Choice | None = None
    json_schema: dict[str, Any] | None = None
    regex: Words | None = None

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None


# A template's field takes any of these names for itself.
_YIELDING = frozenset(TextRequest.__struct_fields__[TextRequest.__struct_fields__.index("lora") :])


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int  # prompt tokens whose KV was reused


class TextOutput(Struct, frozen=True):
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    seed: int
    reasoning: str = ""
    weight_version: int | str = 0
    json: Any = None


class TextOptions(ModelOptions, frozen=True, kw_only=True, tag="text"):
    output_type: ClassVar[type[Struct]] = TextOutput
    engine: ClassVar[str] = "omnistage.workers.text.engine:TextEngine"

    system: str | None = None
    template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    kv_cache_memory: Size | None = None
    prefix_reuse: bool = True

    @property
    def template_fields(self) -> frozenset[str]:
        parts = Formatter().parse(self.template or "{prompt}")
        return frozenset(field for _, field, _, _ in parts if field is not None)

    @property
    def takes_lora(self) -> bool:
        return "lora" not in self.template_fields

    def resolved(self, folder: Path) -> Self:
        try:
            named = all(field.isidentifier() for field in self.template_fields)
        except ValueError:
            named = False
        if not named:
            raise ConfigError(
                "template: a field is an input's name, as in {prompt}; write {{ and }} for braces"
            )
        if (memory := self.kv_cache_memory) is not None:
            memory = size_in_bytes("kv_cache_memory", memory)
        return structs.replace(super().resolved(folder), kv_cache_memory=memory)

    def signature(self) -> Signature:
        fields = self.template_fields
        unread = set() if "prompt" in fields else {"prompt", "messages"}
        return Signature(fields.union(TextRequest.__struct_fields__) - unread, fields - {"prompt"})

    def parse(self, arguments: Mapping[str, Any]) -> TextRequest:
        own = {k: v for k, v in arguments.items() if k in TextRequest.__struct_fields__}
        for name in self.template_fields & _YIELDING if self.template else ():
            own.pop(name, None)
        request = convert(own, TextRequest, InvalidRequest)
        if request.messages and (request.prompt is not None or request.raw):
            raise InvalidRequest("messages: cannot go with `prompt` or `raw`")
        if any(not {"role", "content"} <= message.keys() for message in request.messages or ()):
            raise InvalidRequest("messages: each needs a `role` and a `content`")
        if any(not str(token).isdecimal() for token in request.logit_bias or ()):
            raise InvalidRequest("logit_bias: its keys are token ids")
        if request.choices is not None and not request.choices:
            raise InvalidRequest("choices: there are none")
        forms = [n for n in ("choices", "json_schema", "regex") if getattr(request, n) is not None]
        if len(forms) > 1:
            raise InvalidRequest(f"{forms[0]}: cannot go with `{forms[1]}`")
        if forms and (request.stop or request.ignore_eos):
            raise InvalidRequest(f"{forms[0]}: cannot go with `stop` or `ignore_eos`")
        return request

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        super().check_present(names, signature)
        if "prompt" in signature.names and "prompt" not in names and "messages" not in names:
            raise InvalidRequest("missing 'prompt' or 'messages'")

    def output(self, fields: dict[str, Any]) -> TextOutput:
        return TextOutput(usage=Usage(**fields.pop("usage")), **fields)
