"""The `text` stage type, which runs a transformers language model.

`TextRequest` declares a request's arguments, `TextOutput` its result, and `TextOptions` the config
keys and the checks. The engine is in workers/text/. The string under a field is user documentation:
`make docs` copies it into docs/reference/config.md.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from ...transport.errors import InvalidRequest
from ..options.common import Count, Index, ModelOptions, Seed, Size, size_in_bytes
from ..options.lora import Choice
from ..options.parallel import Ranked, TextParallel
from ..options.quantization import check_quantization
from .prompted import PromptedOptions, PromptedRequest
from .tools import ToolCall, Tools, assistant_message, tools_of

MAX_STOPS, MAX_CHOICES, MAX_CHOICE_CHARACTERS = 1024, 10_000, 250_000
SUMMARY_FIELDS = (
    "text",
    "finish_reason",
    "usage",
    "seed",
    "reasoning",
    "reasoning_tokens",
    "json",
    "tool_calls",
)
Words = Annotated[str, Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class TextRequest(PromptedRequest, frozen=True, dict=True):
    """A text stage's inputs and parameters. With None, the generation config decides."""

    prompt: str | list[Index] | None = None
    """A text, which goes through the chat template if the model has one; or token ids, which are
    taken as they are."""
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    """A conversation, in place of `prompt`. Each message has a `role` and a `content`."""
    raw: bool = False
    """Skip the chat template."""
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    """The most tokens to generate. 0 only prefills, for `hidden_states` or `return_kv_cache`.
    Default: the model's `max_new_tokens` or `max_length`, else up to `max_model_len`."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """0 is greedy. Any other value, or setting `top_p`, `top_k` or `min_p`, turns sampling on.
    Default: the model's."""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Sample from the likeliest tokens that add up to this probability. Default: the model's."""
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    """Sample from this many of the likeliest tokens; 0 turns it off. Default: the model's, else
    50."""
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """Drop tokens below this fraction of the likeliest one's probability. Default: the model's."""
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    """As in transformers: above 1, tokens that have occurred are less likely. Default: the
    model's."""
    presence_penalty: Penalty | None = None
    """As in OpenAI's API: subtracted from the logit of each token that has been generated."""
    frequency_penalty: Penalty | None = None
    """As in OpenAI's API: subtracted from a token's logit each time that it is generated."""
    logit_bias: dict[int | str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    """As in OpenAI's API: maps a token's id to a number that is added to its logit."""
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    """The text ends before the first stop string, which is never streamed. Up to 1,024 strings of
    1,024 characters. Default: the model's `stop_strings`."""
    choices: list[Words] | dict[Words, str] | None = None
    """With a list, the text is one of these strings. With a mapping, the model generates a key, and
    the text is that key's value. Up to 10,000 choices, with 250,000 characters in all."""
    ignore_eos: bool = False
    """Keep generating after the end-of-sequence token."""
    seed: Seed | None = None
    """The seed for sampling. Default: the request's."""
    lora: Choice | None = None
    """An [adapter's](control.md#lora) name, or a mapping from names to scales."""
    json_schema: dict[str, Any] | None = None
    """The text is [JSON that fits this schema](text.md#json-and-regular-expressions), and the
    output `json` is its value."""
    regex: Words | None = None
    """A pattern that the whole text matches, in the syntax of Rust's `regex` crate."""
    logprobs: bool = False
    """Return the log-probability of each new token, [as a tensor](text.md#tensors-out)."""
    top_logprobs: Index = 0
    """Return `logprobs`, and also this many of the likeliest tokens at each step, as `top_logprobs`
    and `top_token_ids`."""
    hidden_states: Annotated[list[int], Meta(max_length=1024)] | None = None
    """The layers whose hidden states to return. 0 is the embeddings, and -1 is after the final
    norm."""
    return_kv_cache: bool = False
    """Return [the KV cache](text.md#the-kv-cache), as the output `kv_cache`."""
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
    audio: Any = None
    """An `Audio` or a file's bytes, or a list of them, for a model that
    [hears](text.md#sound-and-video). It needs no `prompt`."""
    video: Any = None
    """A file's bytes or a list of frames, or a list of such videos."""
    video_fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    """The frame rate of a `video` that is given as frames. Default: 24."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Arguments for the chat template, over those in the stage's option of this name."""
    reasoning_effort: Words | None = None
    """Goes to a chat template that reads it. Any value but `none` also sets `enable_thinking`."""
    continue_final_message: bool | None = None
    """Continue the last of `messages`, in place of starting a new one."""
    add_generation_prompt: bool | None = None
    """End the prompt with the start of the assistant's turn. Default: true, for a new message."""

    @property
    def constrained(self) -> bool:
        """Whether a grammar constrains the text."""
        return self.json_schema is not None or self.regex is not None

    @cached_property
    def offered_tools(self) -> Tools | None:
        """The tools that the model may call. `choices` and `regex` leave no room for a call."""
        return None if self.choices or self.regex else tools_of(self)

    @property
    def json_or_call(self) -> dict[str, Any] | None:
        """The `json_schema`, if the model chooses between such an answer and a call."""
        return self.json_schema if (tools := self.offered_tools) and not tools.required else None


_ARGUMENTS = TextRequest.__struct_fields__
_PROMPTS = ("prompt", "messages", "prompt_embeds", "kv_cache")
_FORMS = ("choices", "json_schema", "regex")
_IMAGES = ("image", "images")
_MEDIA = (*_IMAGES, "audio", "video")
_LOGPROBS = ("logprobs", "top_logprobs", "token_logprobs")
# In each pair, an argument of the first group cannot go with any other argument of the second.
_CONFLICTS = (
    (_PROMPTS[::-1], _PROMPTS),
    (("history",), ("messages", "prompt_embeds", "kv_cache")),
    (_IMAGES, _IMAGES),
    (_MEDIA, ("prompt_embeds", "kv_cache")),
    (_FORMS, _FORMS),
    (("choices",), _LOGPROBS),
    (("continue_final_message",), ("add_generation_prompt",)),
    (("kv_cache",), ("hidden_states",)),
)


class Usage(Struct, frozen=True):
    """The token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int  # prompt tokens whose KV was reused


class TextOutput(Struct, frozen=True):
    """A text stage's result. A field that may be None is None unless it was asked for."""

    # How `omnistage run` saves this struct; see orchestrator/saving.py.
    omits_unset: ClassVar[bool] = True
    summary_fields: ClassVar[tuple[str, ...]] = (*SUMMARY_FIELDS, "token_ids", "weight_version")

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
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
    tool_calls: list[ToolCall] = []
    token_logprobs: list[dict[str, Any]] | None = None
    reasoning_tokens: int = 0
    dropped_messages: int | None = None  # by `fit_history`

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant's message, with its calls, to add to a conversation."""
        return assistant_message(self.text, self.tool_calls)


class TextOptions(Ranked, PromptedOptions, ModelOptions, frozen=True, kw_only=True, tag="text"):
    """The config of a text stage."""

    output_type: ClassVar[type[Struct]] = TextOutput
    engine: ClassVar[str] = "omnistage.workers.text.engine:TextEngine"
    takes_files: ClassVar = (".gguf",)
    request_type: ClassVar = TextRequest
    encoded_prompts: ClassVar = frozenset({"prompt_embeds", "kv_cache"})
    # Add a new argument after `lora`, so that it breaks no template with a field of its name.
    shadowed_by_template: ClassVar = _ARGUMENTS[_ARGUMENTS.index("lora") :]

    system: str | None = None
    """The system message, unless the request's messages have one. Without a chat template it
    precedes the prompt."""
    template: str | None = None
    """Makes the prompt from named inputs, as in `Translate to {language}: {prompt}`; write `{{` and
    `}}` for braces. With `messages`, `{prompt}` is the last user message's text."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments for the model's chat template, as in `{enable_thinking: false}`."""
    generation_config: dict[str, Any] = {}
    """Replaces settings of [the model's generation config](text.md#the-generation-config), as in
    `{num_beams: 1}`. `null` turns one off."""
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    """The most tokens in the prompt and the answer together. A longer prompt is refused, and an
    answer that this limit truncates gets a warning. Default: the model's, or what the KV budget
    holds."""
    kv_cache_memory: Size | None = None
    """The most memory for each rank's [KV cache](text.md#memory), allocated as needed. Default: a
    quarter of free memory; on a CPU at most 4 GiB."""
    encoder_cache_memory: Size | None = None
    """The most memory for the [encoders' outputs](text.md#encoders) of earlier pictures, clips and
    videos. Default: 256 MiB."""
    prefix_reuse: bool = True
    """Reuse the KV cache of a prefix that the prompt shares with an earlier or running request, if
    the two have the same `cache_salt`."""
    prefill_chunk: Count | None = None
    """The most [prompt tokens in a step](text.md#long-prompts) while another request is decoding.
    Default: 128 on a CPU, else 512."""
    vision: bool = False
    """Load the [vision-language class](text.md#images) of a model that also has a text-only one."""
    parallel: TextParallel = TextParallel()
    """Runs each replica on several ranks."""
    cuda_graphs: bool | None = None
    """Run decode steps as [CUDA graphs](text.md#replayed-steps). `false` also turns off their
    counterpart on a CPU. Default: where possible, unless there is a `worker_extension`."""
    quantization: str | dict[str, Any] | None = None
    """`int8`, `int4`, `fp8`, or a back end with [its settings](text.md#quantization)."""

    @property
    def takes_lora(self) -> bool:
        return "lora" not in self.template_fields

    def resolved(self, folder: Path) -> Self:
        self.parallel.check(self)
        check_quantization(self.quantization, self.load_kwargs)
        given = {name: getattr(self, name) for name in ("kv_cache_memory", "encoder_cache_memory")}
        sizes = {name: size and size_in_bytes(name, size) for name, size in given.items()}
        return structs.replace(super().resolved(folder), **sizes)

    def parse(self, arguments: Mapping[str, Any]) -> TextRequest:
        request: TextRequest = super().parse(arguments)
        _check_conflicts(request)
        if isinstance(request.prompt, list) and self.template is not None:
            raise InvalidRequest("prompt: token ids cannot fill the stage's `template`")
        if request.choices is not None:
            _check_choices(request.choices)
        if not request.offered_tools and (tools := tools_of(request)) and tools.required:
            raise InvalidRequest("tool_choice: a required call cannot go with `choices` or `regex`")
        return request

    def output(self, fields: dict[str, Any]) -> TextOutput:
        calls = [ToolCall(**call) for call in fields.pop("tool_calls", ())]
        return TextOutput(usage=Usage(**fields.pop("usage")), tool_calls=calls, **fields)


def _check_choices(choices: list[str] | dict[str, str]) -> None:
    if not 0 < len(choices) <= MAX_CHOICES:
        raise InvalidRequest(f"choices: expected 1 to {MAX_CHOICES}, got {len(choices)}")
    if (size := sum(map(len, choices))) > MAX_CHOICE_CHARACTERS:
        raise InvalidRequest(
            f"choices: {size} characters, over the limit of {MAX_CHOICE_CHARACTERS}"
        )


def _check_conflicts(request: TextRequest) -> None:
    """Refuse arguments that contradict each other."""
    given = {name for name in _ARGUMENTS if _is_given(getattr(request, name))}
    for names, others in _CONFLICTS:
        for name in filter(given.__contains__, names):
            if other := next((each for each in others if each in given and each != name), None):
                raise InvalidRequest(f"{name}: cannot go with `{other}`")
    for name in given.intersection(_FORMS) if request.stop or request.ignore_eos else ():
        raise InvalidRequest(f"{name}: cannot go with `stop` or `ignore_eos`")
    for name in given.intersection(_MEDIA) if isinstance(request.prompt, list) else ():
        raise InvalidRequest(
            f"{'images' if name in _IMAGES else name}: cannot go with a `prompt` of token ids"
        )
    if isinstance(request.prompt, list) and request.history:
        raise InvalidRequest("history: cannot go with a `prompt` of token ids")
    if request.max_tokens == 0:
        if not request.hidden_states and not request.return_kv_cache:
            raise InvalidRequest(
                "max_tokens: expected `int` >= 1, or 0 with `hidden_states` or `return_kv_cache`"
            )
        for name in given.intersection(_FORMS + _LOGPROBS):
            raise InvalidRequest(f"{name}: cannot go with `max_tokens: 0`")


def _is_given(value: Any) -> bool:
    """Whether an argument is other than None, False and 0. `bool` would raise for a tensor."""
    return bool(value) if isinstance(value, int) else value is not None
