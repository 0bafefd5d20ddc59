"""The task stage's engine. A step is one call to the model, shared by the requests that can merge.

Everything that the pipeline does before and after that call stays each request's own.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.pipelines import PipelineException

from ...stages.queue import spare_slots
from ...stages.types.task import TaskOptions
from ...transport.errors import InvalidRequest
from ..model.checks import check_token_id
from ..model.engine import LOADING, ModelEngine, global_generators
from ..model.quantize import Quantizer
from ..nested import leaves
from ..runtime.engine import Job
from ..runtime.finite import require_finite
from ..runtime.scheduler import Limits, Need
from .arguments import TRUNCATING, Arguments
from .loading import check_head, check_weights, inferred_task, load_pipeline
from .merge import UNMERGED, Merger
from .outputs import MAKES, output_fields
from .run import Run, intercept
from .whisper import skip_silence

# What a pipeline raises when it refuses an argument.
_REFUSALS = (ValueError, TypeError, KeyError, PipelineException)


class TaskEngine(ModelEngine[Run]):
    """Loads a task pipeline, and advances its requests from one call of the model to the next."""

    def __init__(self, options: TaskOptions, threads: int) -> None:
        super().__init__(options, threads)
        source, kwargs = options.model, self.load_kwargs
        config, _ = PreTrainedConfig.get_config_dict(source, **kwargs)
        task = self._task = options.task or inferred_task(config)
        with LOADING:
            quantizer = Quantizer(options.quantization, config, self.device, self.dtype)
            kwargs = quantizer.load_kwargs | kwargs
            stock = load_pipeline(task, source, kwargs, device=self.device, dtype=self.dtype)
            model = self.model = stock.model
            check_head(model, config.get("architectures") or [], task)
            self._random_pooler = check_weights(model, source, kwargs, task)
            quantizer.quantize(model)
        model.register_forward_hook(_check_output)
        self._attention = model.config._attn_implementation
        self._vocab_size = _vocab_size(model)
        self._arguments = Arguments(task, stock)
        text = model.config.get_text_config()
        limits = (
            getattr(stock.tokenizer, "model_max_length", None),
            getattr(text, "max_position_embeddings", None),
        )
        self._most_tokens = min((n for n in limits if n and n > 0), default=2**31)

        padders = (getattr(model, "generation_config", None), text, stock.tokenizer)
        pad_tokens = (getattr(each, "pad_token_id", None) for each in padders)
        pad_token = next((token for token in pad_tokens if token is not None), 0)
        self._merger = Merger(task, pad_token, global_generators(self.device))
        intercept(model, "forward", "forward")
        if model.can_generate():
            intercept(model, "generate", "generate")
        if model.config.model_type == "whisper" and model.can_generate():
            # The encoder runs once for each window of a long clip, so others get turns in between.
            intercept(model.get_encoder(), "forward", "encoder", inside="generate")
            skip_silence(model)

        self.limits = Limits(options.max_batch_size, spare=spare_slots(options.max_batch_size))
        mode, reason = "merged", f"{task}; requests share the model's calls"
        if task in UNMERGED:
            mode, reason = "exclusive", f"{task}; one call at a time"
        signature, schemas = self._arguments.signature, self._arguments.schemas
        self._set_ready(signature, mode, reason, schemas=schemas, makes=MAKES.get(task, ""))

    def open(self, job: Job[Run]) -> None:
        given = job.params | job.inputs
        seed = given.pop("seed", None)
        seed = job.params["seed"] if seed is None else seed
        named = self._arguments.checked(given)
        if self._random_pooler and named.get("pool"):
            raise InvalidRequest("pool: the checkpoint has no weights for the model's pooler")
        job.settled_params = {"seed": seed}
        if long := self._arguments.is_long(named):
            added = {k: v for k, v in self._arguments.for_a_long_clip().items() if not named.get(k)}
            named |= added
            job.settled_params |= added
        call = functools.partial(self._arguments.call, named)
        job.state = Run(call, self._merger.generators, seed)
        job.state.windowed = long
        self._advance(job)
        if job.error:
            self.close(job)
            raise job.error

    def step(self, jobs: list[Job[Run]]) -> None:
        calls = [job.state.call for job in jobs]
        outputs = self._merger.merged(calls) if len(calls) > 1 else [None]
        for job, output in zip(jobs, outputs, strict=True):
            self._advance(job, output)

    def close(self, job: Job[Run]) -> None:
        job.state.cancel()

    def _advance(self, job: Job[Run], output: Any = None) -> None:
        """Run the job to its next call, and give it that call's need, its output or its error.

        This must not raise, because the other jobs in the step cannot take that step again."""
        run = job.state
        try:
            result = self._resume(run, output)
            if run.dead:
                if isinstance(result, dict):  # `generate` may have made a sound, for example.
                    require_finite(result, "the output")
                job.output = {"value": result} | output_fields(result)
            elif run.windowed and run.call.method == "generate":
                job.need = Need()
            else:
                self._check_tokens(job, run.call.arguments.get("input_ids"))
                job.need = Need(self._merger.key(run.call))
        except Exception as error:
            job.error = error

    def _resume(self, run: Run, output: Any) -> Any:
        """Resume the run with its own attention implementation on the shared model.

        For word timestamps, Whisper switches the model to eager attention and never back."""
        self._use_attention(run.attention or self._attention)
        try:
            return run.resume(output)
        except _REFUSALS as error:
            raise InvalidRequest(f"{type(error).__name__}: {error}") from None
        finally:
            run.attention = self.model.config._attn_implementation
            self._use_attention(self._attention)

    def _use_attention(self, name: str) -> None:
        if self.model.config._attn_implementation != name:
            self.model.config._attn_implementation = name

    def _check_tokens(self, job: Job[Run], tokens: Any) -> None:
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


def _vocab_size(model: Any) -> int:
    """Return the number of token ids that the model takes, or 0 if it does not say."""
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        table = None
    stated = getattr(model.config.get_text_config(), "vocab_size", None)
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
