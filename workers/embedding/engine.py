"""What the embedding and rerank engines share: loading, control calls, and batching by length.

A request is a list of inputs, which `slices.py` cuts up. A step is one forward. It takes the next
slice of each request whose slice is about as wide, so little of the work goes to padding.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sentence_transformers.util import batch_to_device
from transformers import PreTrainedConfig

from ...stages.options.schemas import Schema, arguments_of
from ...stages.types.embedding import EncoderOptions, EncoderRequest
from ...transport.errors import ConfigError, InvalidRequest, listed, unknown
from ..model.checks import check_token_id
from ..model.control.engine import ControlledEngine
from ..model.control.parameters import Modules
from ..model.engine import LOADING
from ..model.linear import prepack, unpack
from ..model.quantize import Quantizer
from ..runtime.engine import Job
from ..runtime.finite import require_finite
from ..runtime.scheduler import Limits, Need
from ..task.loading import check_weights
from .slices import Slice, slices

PICTURE_TOKENS = 256  # What a picture counts as in `max_batch_tokens`.
# Of a huge text, only this many characters are tokenized for each token that the model reads.
_CHARACTERS_PER_TOKEN = 100
_NARROWEST = 16  # Slices up to this width all share steps.
_UNCUT = {"text": {"truncation": False, "padding": False, "max_length": None, "verbose": False}}


class Reading(NamedTuple):
    """How inputs become the model's features. Only requests with equal readings share a forward."""

    kind: str  # "text", "image", or a kind of a subclass's own.
    prompt: str | None = None
    task: str | None = None  # "query" or "document". A model may have a branch for each.


@dataclass
class Work:
    """One request's inputs, and the results that it has so far."""

    request: Any
    name: str  # The argument that holds the inputs, for messages.
    inputs: Sequence[Any]  # Each is a text, a pair of texts or a picture.
    reading: Reading
    slices: Iterator[Slice] = field(init=False)
    slice: Slice = field(init=False)  # The next one to run.
    rows: dict[int, np.ndarray] = field(default_factory=dict)  # By the input's index.
    tokens: int = 0
    truncated: set[int] = field(default_factory=set)


class EncoderEngine(ControlledEngine[Work]):
    """Runs a model of sentence-transformers. A subclass says what it takes and what it gives."""

    model_class: ClassVar[Any]
    output_feature: ClassVar[str]  # The entry of the model's output that has a row for each input.
    pipeline_task: ClassVar[str]  # The transformers task that reads the same weights.

    def __init__(self, options: EncoderOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        self._config, _ = PreTrainedConfig.get_config_dict(options.model, **self.hub_kwargs)
        self._quantizer = Quantizer(options.quantization, self._config, self.device, self.dtype)
        with LOADING:
            self.model = self._load()
        self._max_length = self._settle_max_length()
        self._takes_media = not {"text", "message"}.issuperset(self.model.modalities)
        # SigLIP's tokenizer gives no attention mask, so the model reads its padding. It was trained
        # on texts that are padded to the full length, and any other length changes its output.
        names = getattr(getattr(self.model, "tokenizer", None), "model_input_names", None)
        self._pads_fully = bool(names and "attention_mask" not in names)
        on_cpu = self.device.type == "cpu"
        self._budget = options.max_batch_tokens or (2048 if on_cpu else 16_384)
        # An accelerator loses more to small batches than to padding.
        self._widths_per_doubling = 4 if on_cpu else 1
        self.limits = Limits(options.max_batch_size, rows_per_step=self._budget)
        self._set_batch_size(options.max_batch_size)
        self._take_up()
        self._take_control(_weight_modules(self.model))

    def _announce(self, makes: str, schemas: dict[str, Schema]) -> None:
        """Set `ready`. `schemas` replace those that the request's struct declares."""
        schemas = arguments_of(self._options.request_type) | schemas
        schemas["prompt_name"] = {"enum": [*self.model.prompts, None]}
        reason = f"inputs of like lengths share a forward of up to {self._budget} tokens"
        self._set_ready(self._options.signature(), "batched", reason, schemas=schemas, makes=makes)

    @abstractmethod
    def _work_of(self, request: Any) -> Work:
        """Check a request against the model, and list its inputs."""

    @abstractmethod
    def _output_of(self, work: Work, rows: np.ndarray) -> dict[str, Any]:
        """Return the output's fields, given the model's row for each input."""

    def open(self, job: Job[Work]) -> None:
        given = {k: v for k, v in (job.params | job.inputs).items() if v is not None}
        self._options.check_present(given, self.ready.signature)
        work = job.state = self._work_of(self._options.parse(given))
        is_text = work.reading.kind != "image"
        work.slices = slices(
            [_characters(each) if is_text else 0 for each in work.inputs],
            lambda index: self._count_tokens(work, index) if is_text else PICTURE_TOKENS,
            max_length=self._max_length if is_text else PICTURE_TOKENS,
            budget=self._budget,
        )
        self._take_slice(job)

    def step(self, jobs: list[Job[Work]]) -> None:
        inputs = [job.state.inputs[index] for job in jobs for index in job.state.slice.indexes]
        rows, width = self._forward(inputs, jobs[0].state.reading)
        ends = np.cumsum([len(job.state.slice.indexes) for job in jobs])
        for job, own in zip(jobs, np.split(rows, ends[:-1]), strict=True):
            try:
                self._advance(job, own, width)
            except Exception as error:  # The others have advanced, so the step cannot be repeated.
                job.error = error

    def close(self, job: Job[Work]) -> None:
        del job.state.slices  # The generator refers to the state, which would make a cycle.

    def _reading(self, kind: str, request: EncoderRequest) -> Reading:
        """Look up the prompt that a request names, as the library's `encode_query` does."""
        prompts, name = self.model.prompts, request.prompt_name
        if name is not None and name not in prompts:
            raise InvalidRequest(f"prompt_name: {unknown('prompt', name, prompts)}")
        task = name if name in ("query", "document") else None
        return Reading(kind, prompts.get(name or self.model.default_prompt_name), task)

    def _take_slice(self, job: Job[Work]) -> None:
        """Tell the scheduler about the job's next slice. Short requests go before long ones."""
        work = job.state
        indexes, _, width = work.slice = next(work.slices)
        if self._pads_fully and work.reading.kind != "image":
            width = self._max_length
        group = math.ceil(math.log2(max(width, _NARROWEST)) * self._widths_per_doubling)
        steps_left = math.ceil((len(work.inputs) - len(work.rows)) / len(indexes)) - 1
        rows = len(indexes) * 2 ** (group / self._widths_per_doubling)
        job.need = Need((work.reading, group), rows, steps_left)

    def _advance(self, job: Job[Work], rows: np.ndarray, width: int) -> None:
        """Store a slice's results. The model read at most `width` tokens of each input."""
        work = job.state
        require_finite(rows, "the model's output")
        work.rows.update(zip(work.slice.indexes, rows.copy(), strict=True))
        for index, length in zip(work.slice.indexes, work.slice.lengths, strict=True):
            work.tokens += min(length, width)
            if width and (length > width or self._is_huge(work.inputs[index])):
                work.truncated.add(index)
        if work.truncated and work.request.truncation is False:
            problem = f"{_subject(work)} longer than the {width} tokens that the model reads"
            raise InvalidRequest(f"{problem}; set `truncation` to true to allow a cut")
        if len(work.rows) < len(work.inputs):
            self._take_slice(job)
            return
        if work.truncated:
            job.warnings.append(f"{_subject(work)} cut to the {width} tokens that the model reads")
        ordered = np.stack([work.rows[index] for index in range(len(work.inputs))])
        job.output = self._output_of(work, ordered) | {"tokens": work.tokens}

    def _forward(self, inputs: list[Any], reading: Reading) -> tuple[np.ndarray, int]:
        """Return the model's row for each input, and the most tokens that it read of one."""
        padding = {"text": {"padding": "max_length"}} if self._pads_fully else None
        features = self._features(inputs, reading, padding)
        width = 0
        if reading.kind != "image" and (tokens := features["input_ids"]).numel():
            width = min(tokens.shape[-1], self._max_length)
            check_token_id(int(tokens.max()), self._vocab_size, "the text")
        with torch.inference_mode():
            task = {"task": reading.task} if reading.task else {}
            output = self.model(batch_to_device(features, self.device), **task)
        return output[self.output_feature].float().cpu().numpy(), width

    def _count_tokens(self, work: Work, index: int) -> int:
        features = self._features([work.inputs[index]], work.reading, _UNCUT)
        return int(features["input_ids"].numel())

    def _features(self, inputs: list[Any], reading: Reading, settings: Any) -> Any:
        """Have the library tokenize texts or prepare pictures. `settings` go to its processor."""
        if reading.kind != "image":
            inputs = [self._as_text(each) for each in inputs]
        given = {"task": reading.task, "processing_kwargs": settings}
        return self.model.preprocess(
            inputs, prompt=reading.prompt, **{k: v for k, v in given.items() if v}
        )

    def _as_text(self, text: str | tuple[str, str]) -> Any:
        """Mark a text as one. The library would fetch a string that is a picture's URL or path."""
        if isinstance(text, tuple):
            return tuple(map(self._as_text, text))
        text = text[: self._max_length * _CHARACTERS_PER_TOKEN]
        return {"text": text} if self._takes_media else text

    def _is_huge(self, text: str | tuple[str, str]) -> bool:
        longest = max(map(len, text)) if isinstance(text, tuple) else len(text)
        return longest > self._max_length * _CHARACTERS_PER_TOKEN

    def _settle_max_length(self) -> int:
        """Apply `max_length`, and keep the tokenizer within the model's positions."""
        backbone, asked = self.model.transformers_model, self._options.max_length
        if backbone is None:  # A table of static embeddings reads any length.
            if asked:
                raise ConfigError("max_length: this model reads texts of any length")
            self._vocab_size = 2**31
            return 2**31
        config = backbone.config.get_text_config()
        self._vocab_size = getattr(config, "vocab_size", 2**31)
        positions = max(getattr(config, "max_position_embeddings", 0), 0) or 2**31
        if asked and asked > positions:
            raise ConfigError(f"max_length: {asked} is over the model's {positions} positions")
        length: int = asked or min(self.model.max_seq_length or positions, positions)
        if length != self.model.max_seq_length:
            self.model.max_seq_length = length
        return length

    def _load(self) -> Any:
        own = self.hub_kwargs | {"trust_remote_code": self.load_kwargs["trust_remote_code"]}
        rest = {key: value for key, value in self.load_kwargs.items() if key not in own}
        rest = {"dtype": self.dtype or "auto"} | self._quantizer.load_kwargs | rest
        model = self.model_class(
            self._options.model,
            device=None if "device_map" in rest else str(self.device),
            cache_folder=own.pop("cache_dir", None),
            model_kwargs=rest,
            **own,
        )
        model.prompts |= self._options.prompts
        if (backbone := model.transformers_model) is None:
            if self._options.quantization:
                raise ConfigError("quantization: this model has no transformer to quantize")
            return model.eval()
        source = self._options.model
        check_weights(backbone, source, self.load_kwargs, self.pipeline_task, option="model")
        self._quantizer.quantize(backbone)
        return model.eval()

    def _load_again(self) -> Modules:
        return _weight_modules(self._load())

    def _let_go(self) -> None:
        unpack(self.model)

    def _take_up(self) -> None:
        prepack(self.model)


def _weight_modules(model: Any) -> Modules:
    """Name the transformer's weights as its checkpoint does, and other modules' by position."""
    (_, first), *others = model.named_children()
    return {"": getattr(first, "model", first)} | dict(others)


def _characters(text: str | tuple[str, str]) -> int:
    return sum(map(len, text)) if isinstance(text, tuple) else len(text)


def _subject(work: Work) -> str:
    """Start a sentence about a request's truncated inputs."""
    if len(work.inputs) == 1:
        return f"{work.name}: it is"
    numbers = listed([str(index) for index in sorted(work.truncated)])
    if len(work.truncated) == 1:
        return f"{work.name}: item {numbers} is"
    return f"{work.name}: items {numbers} are"
