"""The text stage's options, parameters and output."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from ...transport.errors import InvalidRequest
from ...transport.messages import Signature
from ..options.common import Count, Index, ModelOptions, Seed, Size, size_in_bytes
from ..options.convert import convert
from ..options.lora import Choice
from ..options.parallel import Ranked, TextParallel
from .template import check_template, fields_of

DEFAULT_MAX_TOKENS = 256
MAX_STOPS, MAX_CHOICES, MAX_CHOICE_CHARACTERS = 1024, 10_000, 250_000
Words = Annotated[str, Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class TextRequest(Struct, frozen=True):
    """A text stage's inputs and parameters. None follows the model's generation config."""

    prompt: str | list[Index] | None = None
    """A text, which goes through the chat template if the model has one; or token ids, which are
    taken as they are."""
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    """A conversation, in place of `prompt`. Each message has a `role` and a `content`."""
    raw: bool = False
    """Skip the chat template."""
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    """The most tokens to write. 0 only reads the prompt, for `hidden_states` or `return_kv_cache`.
    Default: the model's `max_new_tokens` or `max_length`, else 256."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """0 is greedy. Otherwise setting this, `top_p`, `top_k` or `min_p` turns sampling on.
    Default: the model's."""
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    """Sample from the likeliest tokens that add up to this probability. Default: the model's."""
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    """Sample from so many of the likeliest tokens; 0 turns it off. Default: the model's, else
    50."""
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Drop tokens below this fraction of the likeliest one's probability. Default: the model's."""
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    """As in transformers: above 1, tokens that have occurred are less likely. Default: the
    model's."""
    presence_penalty: Penalty | None = None
    """As in OpenAI's API: taken from the logit of each token that has been written."""
    frequency_penalty: Penalty | None = None
    """As in OpenAI's API: taken from a token's logit for each time it has been written."""
    logit_bias: dict[int | str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    """As in OpenAI's API: from a token's id to what is added to its logit."""
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    """The text ends before the first of these, which is never streamed. Up to 1,024 strings of
    1,024 characters. Default: the model's `stop_strings`."""
    choices: list[Words] | dict[Words, str] | None = None
    """A list: the text is one of these strings. A mapping: the model writes a key, and the text is
    its value. Up to 10,000 choices, with 250,000 characters in all."""
    ignore_eos: bool = False
    """Go on past the end-of-sequence token."""
    seed: Seed | None = None
    """For sampling. Default: the request's."""
    lora: Choice | None = None
    """An [adapter's](control.md#lora) name, or a mapping from names to scales."""
    json_schema: dict[str, Any] | None = None
    """The text is [JSON that fits this schema](text.md#json-and-regular-expressions), and the
    output `json` is its value."""
    regex: Words | None = None
    """The whole text matches this, in the syntax of Rust's `regex` crate."""
    logprobs: bool = False
    """Give the log-probability of each new token, [as a tensor](text.md#tensors-out)."""
    top_logprobs: Index = 0
    """Give that, and so many of the likeliest tokens at each step, as `top_logprobs` and
    `top_token_ids`."""
    hidden_states: Annotated[list[int], Meta(max_length=1024)] | None = None
    """The layers whose hidden states to give. 0 is the embeddings, and -1 is after the final
    norm."""
    return_kv_cache: bool = False
    """Give [the KV cache](text.md#the-kv-cache), as the output `kv_cache`."""
    prompt_embeds: Any = None
    """In place of a prompt: a tensor or array of `[1, tokens, width]` or `[tokens, width]`."""
    kv_cache: dict[str, Any] | None = None
    """In place of a prompt: another stage's `kv_cache`, with all its tokens."""
    image: Any = None
    """A PIL image, for a [vision-language model](text.md#images)."""
    images: Any = None
    """A list of PIL images, in place of `image`."""
    history: list[dict[str, Any]] | None = None
    """Earlier messages, which go before `prompt`. Edges and `template` thus see only the last
    turn."""

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None


# A template's field takes any of these names for itself.
_YIELDING = frozenset(TextRequest.__struct_fields__[TextRequest.__struct_fields__.index("lora") :])

_PROMPTS = ("prompt", "messages", "prompt_embeds", "kv_cache")
_FORMS = ("choices", "json_schema", "regex")
_IMAGES = ("image", "images")
_LOGPROBS = ("logprobs", "top_logprobs")
# Each of the first names cannot go with any other of the second.
_CONFLICTS = (
    (_PROMPTS[::-1], _PROMPTS),
    (("messages",), ("raw",)),
    (("history",), ("messages", "raw", "prompt_embeds", "kv_cache")),
    (_IMAGES, (*_IMAGES, "prompt_embeds", "kv_cache")),
    (_FORMS, _FORMS),
    (("choices",), _LOGPROBS),
    (("kv_cache",), ("hidden_states",)),
)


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
    logprobs: Any = None  # [tokens]
    top_logprobs: Any = None  # [tokens, k]
    top_token_ids: Any = None
    hidden_states: list[Any] | None = None  # [1, tokens, width] for each layer that was asked for
    kv_cache: dict[str, Any] | None = None


class TextOptions(Ranked, ModelOptions, frozen=True, kw_only=True, tag="text"):
    output_type: ClassVar[type[Struct]] = TextOutput
    engine: ClassVar[str] = "omnistage.workers.text.engine:TextEngine"

    system: str | None = None
    """The system message, unless the request's messages have one. Without a chat template it
    precedes the prompt."""
    template: str | None = None
    """Makes the prompt from named inputs, as in `Translate to {language}: {prompt}`; write `{{` and
    `}}` for braces. With `messages`, `{prompt}` is the last one's text."""
    chat_template_kwargs: dict[str, Any] = {}
    """For the model's chat template, as in `{enable_thinking: false}`."""
    generation_config: dict[str, Any] = {}
    """Replaces settings of [the model's generation config](text.md#the-generation-config), as in
    `{num_beams: 1}`. `null` turns one off."""
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    """Tokens in prompt and answer together. A longer prompt is refused; a cut answer is a warning.
    Default: the model's, or what the KV budget holds."""
    kv_cache_memory: Size | None = None
    """The KV budget of each rank, taken as needed. Requests wait while their number times the
    longest would exceed it. Default: a quarter of free memory; on a CPU at most 4 GiB."""
    prefix_reuse: bool = True
    """Reuse the KV of a prompt's start that an earlier or running request shares, if the two have
    the same `cache_salt`."""
    prefill_chunk: Count | None = None
    """The most [prompt tokens in a step](text.md#long-prompts) while another request is decoding.
    Default: 128 on a CPU, else 512."""
    vision: bool = False
    """Load the [vision-language class](text.md#images) of a model that also has a text-only one."""
    parallel: TextParallel = TextParallel()
    """Spreads a replica over several ranks."""
    cuda_graphs: bool | None = None
    """Run decode steps as [CUDA graphs](text.md#on-a-gpu). Default: where it can, unless there is a
    `worker_extension`."""

    @property
    def template_fields(self) -> frozenset[str]:
        return fields_of(self.template)

    @property
    def takes_lora(self) -> bool:
        return "lora" not in self.template_fields

    def resolved(self, folder: Path) -> Self:
        check_template(self.template)
        self.parallel.check(self)
        if (memory := self.kv_cache_memory) is not None:
            memory = size_in_bytes("kv_cache_memory", memory)
        return structs.replace(super().resolved(folder), kv_cache_memory=memory)

    def signature(self) -> Signature:
        fields = self.template_fields
        unread = set() if "prompt" in fields else {"prompt", "messages"}
        unread |= set() if self.template is None else {"prompt_embeds", "kv_cache"} - fields
        return Signature(fields.union(TextRequest.__struct_fields__) - unread, fields - {"prompt"})

    def parse(self, arguments: Mapping[str, Any]) -> TextRequest:
        own = {k: v for k, v in arguments.items() if k in TextRequest.__struct_fields__}
        for name in self.template_fields & _YIELDING if self.template else ():
            own.pop(name, None)
        request = convert(own, TextRequest, InvalidRequest)
        _check_conflicts(request)
        if isinstance(request.prompt, list) and self.template is not None:
            raise InvalidRequest("prompt: token ids cannot fill the stage's `template`")
        check_messages(request.messages or request.history or [])
        if any(not str(token).isdecimal() for token in request.logit_bias or ()):
            raise InvalidRequest("logit_bias: its keys are token ids")
        if request.choices is not None:
            _check_choices(request.choices)
        return request

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        self.parse(arguments)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        super().check_present(names, signature)
        if "prompt" in signature.names and not any(name in names for name in _PROMPTS):
            raise InvalidRequest("missing 'prompt' or 'messages'")

    def output(self, fields: dict[str, Any]) -> TextOutput:
        return TextOutput(usage=Usage(**fields.pop("usage")), **fields)


def check_messages(messages: list[dict[str, Any]]) -> None:
    if any(not {"role", "content"} <= message.keys() for message in messages):
        raise InvalidRequest("messages: each needs a `role` and a `content`")
    if any(not isinstance(message["content"], str | list | None) for message in messages):
        raise InvalidRequest("messages: a content is a string or a list of parts")


def _check_choices(choices: list[str] | dict[str, str]) -> None:
    if not 0 < len(choices) <= MAX_CHOICES:
        raise InvalidRequest(f"choices: expected 1 to {MAX_CHOICES}, got {len(choices)}")
    if (size := sum(map(len, choices))) > MAX_CHOICE_CHARACTERS:
        raise InvalidRequest(
            f"choices: they have {size} characters, over the limit of {MAX_CHOICE_CHARACTERS}"
        )


def _check_conflicts(request: TextRequest) -> None:
    given = {
        name
        for name, value in structs.asdict(request).items()
        if (value if isinstance(value, int) else value is not None)
    }
    for names, others in _CONFLICTS:
        for name in filter(given.__contains__, names):
            if other := next((each for each in others if each in given and each != name), None):
                raise InvalidRequest(f"{name}: cannot go with `{other}`")
    for name in given.intersection(_FORMS) if request.stop or request.ignore_eos else ():
        raise InvalidRequest(f"{name}: cannot go with `stop` or `ignore_eos`")
    if isinstance(request.prompt, list) and given.intersection(_IMAGES):
        raise InvalidRequest("images: cannot go with a `prompt` of token ids")
    if isinstance(request.prompt, list) and request.history:
        raise InvalidRequest("history: cannot go with a `prompt` of token ids")
    if request.max_tokens == 0:
        if not request.hidden_states and not request.return_kv_cache:
            raise InvalidRequest(
                "max_tokens: expected `int` >= 1, or 0 with `hidden_states` or `return_kv_cache`"
            )
        for name in given.intersection(_FORMS + _LOGPROBS):
            raise InvalidRequest(f"{name}: cannot go with `max_tokens: 0`")
