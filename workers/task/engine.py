"""The task stage's engine. Each request is one call of the stock pipeline.

A model that generates is stepped a token at a time, and any other a forward at a time. Everything
that the pipeline does before and after stays each request's own.
"""

import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.pipelines import PipelineException

from ...stages.types.task import TaskOptions
from ...transport.errors import InvalidRequest
from ...transport.messages import Chunk, TextDelta
from ..model.checks import check_token_id
from ..model.engine import LOADING
from ..model.merged.engine import GenerateEngine, Generation
from ..model.parking import park
from ..model.quantize import Quantizer
from ..model.wrapping import Function, wrap_method
from ..nested import leaves
from ..runtime.engine import Job
from ..runtime.finite import require_finite
from ..runtime.scheduler import Need
from .arguments import SPEECH, TRUNCATING, Arguments
from .conversations import transcribed
from .loading import check_head, check_weights, inferred_task, load_pipeline
from .merge import UNMERGED, Call, ForwardMerger
from .outputs import MAKES, output_fields, take_warnings
from .streams.codec import Unstreamable, Windows, record_decodes
from .streams.speech import Speech, check_streaming
from .streams.transcript import Transcript
from .whisper import follow_windows

# What a pipeline raises when it refuses an argument.
_REFUSALS = (ValueError, TypeError, KeyError, PipelineException)
_job: ContextVar[Job[Generation] | None] = ContextVar("job", default=None)  # Each call has its own.


class TaskEngine(GenerateEngine):
    """Loads a task pipeline, and advances its requests together."""

    _speech: tuple[Windows | None, int] | None = None  # Set if sound can be streamed.

    def __init__(self, options: TaskOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._source = options.model
        config, _ = PreTrainedConfig.get_config_dict(options.model, **self.load_kwargs)
        task = self._task = options.task or inferred_task(config)
        with LOADING:
            self._quantizer = Quantizer(options.quantization, config, self.device, self.dtype)
            stock = self._pipeline = self._load_pipeline()
            model = self.model = stock.model
            check_head(model, config.get("architectures") or [], task)
            self._random_pooler = check_weights(model, options.model, self.load_kwargs, task)
            self._quantizer.quantize(model)
        model.register_forward_hook(_check_output)
        self._vocab_size = _vocab_size(model)
        arguments = self._arguments = Arguments(task, stock)
        self._streams_text = _writes_plain_text(stock, arguments)
        text = _text_config(model)
        limits = (
            getattr(stock.tokenizer, "model_max_length", None),
            getattr(text, "max_position_embeddings", None),
        )
        self._most_tokens = min((n for n in limits if n and n > 0), default=2**31)

        ready = partial(
            self.serve, arguments.signature, schemas=arguments.schemas, makes=MAKES.get(task, "")
        )
        if self._generates():
            ready(reason=task)
            self._prepare_to_generate()
        elif task in UNMERGED:
            ready("exclusive", f"{task}; one call at a time")
        else:
            ready("merged", f"{task}; requests share the model's calls")
        pad_tokens = (getattr(each, "pad_token_id", None) for each in (text, stock.tokenizer))
        self._forwards = ForwardMerger(task, next((t for t in pad_tokens if t is not None), 0))
        self._parked: dict[int, Call] = {}  # By job.
        self._intercept("generate" if self._generates() else "forward")

    def load(self) -> Any:
        model = self._load_pipeline().model
        self._quantizer.quantize(model)
        return model

    def run(self, job: Job[Generation]) -> dict[str, Any]:
        given = job.params | job.inputs
        given.pop("seed", None)
        _job.set(job)
        conversation = {}
        if self._task == SPEECH and "messages" in given:
            messages = given.pop("messages")

            def hear(clip: Any) -> str:
                result = self._call(job, self._checked(job, given | {"audio": clip}))
                return str(result["text"].strip())

            conversation["messages"] = transcribed(messages, hear)
            if "audio" not in given:
                return {"value": conversation}
        named = self._checked(job, given)
        streams = self._streams(job, named) if job.outlet else []
        result = self._call(job, named)
        fields = output_fields(result)
        if not all(each.finish(fields[each.field]) for each in streams if each.field in fields):
            self._speech, self._streams_text = None, False
            self.explain("it has stopped streaming, as a stream differed from its result")
            raise RuntimeError("what was streamed is not the start of the result; ask again")
        job.used_seed = job.state.call.has_drawn()
        return {"value": result | conversation if conversation else result} | fields

    def step(self, jobs: list[Job[Generation]]) -> None:
        calls = [self._parked[job.id] for job in jobs if job.id in self._parked]
        if len(calls) < 2:
            super().step(jobs)
            return
        with torch.inference_mode():
            outputs = self._forwards.merged(calls)
        for job, output in zip(jobs, outputs, strict=True):
            self._parked[job.id] = Call(lambda own=output: own, {})
            super().step([job])

    def close(self, job: Job[Generation]) -> None:
        super().close(job)
        self._parked.pop(job.id, None)

    def _generates(self) -> bool:
        return bool(self.model.can_generate())

    def _load_pipeline(self) -> Any:
        kwargs = self._quantizer.load_kwargs | self.load_kwargs
        return load_pipeline(self._task, self._source, kwargs, device=self.device, dtype=self.dtype)

    def _prepare_to_generate(self) -> None:
        """Warm the model up, and find out whether its sound can be streamed."""
        if self.model.config.model_type == "whisper":
            follow_windows(self.model)
        examples, call = self._arguments.examples(), self._arguments.call
        self.try_out(*(partial(call, example) for example in examples))
        talks = getattr(self.model, "has_talker", False)
        if not examples or not (talks or self.ready.makes == "audio"):
            return

        def speak(tokens: int) -> Any:
            limits = dict.fromkeys(["max_new_tokens"] + ["talker_max_new_tokens"] * talks, tokens)
            return output_fields(call(examples[-1] | limits))["audio"]

        try:
            record_decodes(self._pipeline)
            with torch.inference_mode():
                self._speech = check_streaming(self.model, speak)
        except Unstreamable as why:
            self.explain(f"its sound is not streamed, as {why}")

    def _call(self, job: Job[Generation], named: dict[str, Any]) -> Any:
        try:
            result = self._arguments.call(named)
        except _REFUSALS as error:
            raise InvalidRequest(f"{type(error).__name__}: {error}") from None
        if isinstance(result, dict):  # `generate` may have made a sound, for example.
            require_finite(result, "the output")
        warnings = take_warnings(result)
        if self._arguments.is_silent(named):
            return {"text": ""} | ({"chunks": []} if "chunks" in result else {})
        job.warnings += warnings
        return result

    def _checked(self, job: Job[Generation], given: dict[str, Any]) -> dict[str, Any]:
        """Return the pipeline's arguments, and set the job's settled parameters."""
        named = self._arguments.checked(given)
        if self._random_pooler and named.get("pool"):
            raise InvalidRequest("pool: the checkpoint has no weights for the model's pooler")
        job.settled_params = {"seed": job.state.call.seed}
        if self._arguments.is_long(named):
            added = {k: v for k, v in self._arguments.for_a_long_clip().items() if not named.get(k)}
            named |= added
            job.settled_params |= added
        return named

    def _streams(self, job: Job[Generation], named: dict[str, Any]) -> list[Speech | Transcript]:
        """Start to stream the job's text and then its sound, as far as they can be."""
        streams: list[Speech | Transcript] = []
        if self._speech:
            streams.append(Speech(*self._speech, lambda audio: self.emit(job, Chunk(audio))))
        overlaps = named.get("chunk_length_s")
        if self._streams_text and not (overlaps or self._arguments.is_silent(named)):
            text = Transcript(self._pipeline.tokenizer, lambda t: self.emit(job, TextDelta(t)))
            text.successor = streams[0] if streams else text.successor
            streams.insert(0, text)
        if streams:
            self.observe(job, streams[0])
        return streams

    def _intercept(self, name: str) -> None:
        """Check the tokens that a request gives to this method, and park it at a forward."""
        names = list(inspect.signature(getattr(self.model, name)).parameters)

        def method(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            if (job := _job.get()) is None:
                return stock(*args, **kwargs)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            self._check_tokens(job, arguments.get("input_ids"))
            if name == "generate":
                return stock(*args, **kwargs)
            self._parked[job.id] = call = Call(stock, arguments)
            park(Need(self._forwards.key(call), rows=0))
            call = self._parked.pop(job.id)
            return call.stock(**call.arguments)

        wrap_method(self.model, name, method)

    def _check_tokens(self, job: Job[Generation], tokens: Any) -> None:
        """Refuse a text that the model cannot read, or that the pipeline would silently cut."""
        length, most = 0 if tokens is None else tokens.shape[-1], self._most_tokens
        if length > most:
            raise InvalidRequest(f"the text has {length} tokens, and the model reads {most}")
        if length and self._vocab_size:
            check_token_id(int(tokens.max()), self._vocab_size, "the text")
        given = job.params | job.inputs
        allowed = given.get("truncation") or given.get("stride") is not None
        if length == most and self._task in TRUNCATING and not allowed:
            stride = ", or `stride` to read it all" * (self._task == "token-classification")
            raise InvalidRequest(
                f"the text fills the model's {most} tokens, and any more of it would be cut; "
                f"set `truncation` to allow that{stride}"
            )


def _writes_plain_text(pipeline: Any, arguments: Arguments) -> bool:
    """Return whether the output's `text` is what the tokenizer makes of a loop's new tokens."""
    transcribes = getattr(pipeline, "type", "").startswith(("seq2seq", "prompted"))
    chats = "generation_mode" in arguments.schemas
    return chats or (transcribes and not getattr(pipeline, "parsing", None))


def _text_config(model: Any) -> Any:
    """Return the config of the part that reads the text. MusicGen's decoder has one too."""
    return getattr(model.config, "text_encoder", None) or model.config.get_text_config()


def _vocab_size(model: Any) -> int:
    """Return the number of token ids that the model takes, or 0 if it does not say."""
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        table = None
    config = _text_config(model)  # CSM's `vocab_size` counts its codes.
    stated = getattr(config, "text_vocab_size", getattr(config, "vocab_size", None))
    return max(stated or 0, getattr(table, "num_embeddings", 0))


def _check_output(model: Any, args: Any, output: Any) -> None:
    """Refuse NaN in a forward's output, before the pipeline turns it into a label or a token."""
    named = output if isinstance(output, dict) else dict(enumerate(leaves(output, Tensor)[:1]))
    for index, (name, value) in enumerate(named.items()):
        if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
            continue
        if index == 0 or str(name).startswith(("logits", "pred", "pooler")):
            # Only the maximum of logits is checked, because minus infinity may ban a class.
            checked = value.amax() if "logits" in str(name) else torch.stack(value.aminmax())
            require_finite(checked, f"the model's {name or 'output'}")
