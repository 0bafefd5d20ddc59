"""A step is one call to the model. All that a pipeline does around it stays each request's own."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, pipeline
from transformers.pipelines import PipelineException

from ...stages.queue import spare_slots
from ...stages.types.task import TaskOptions, task_of
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Ready
from ...transport.values.audio import Audio
from ..model.engine import LOADING, ModelEngine, global_generators, tensors_of, weight_bytes
from ..runtime.engine import Job
from ..runtime.finite import require_finite
from ..runtime.scheduler import Limits, Need
from .arguments import CUTTING, Arguments
from .merge import UNMERGED, Merger
from .run import Run, intercept
from .trained import check_head, check_weights
from .whisper import skip_silence

_MAKES = {"automatic-speech-recognition": "transcript", "text-to-audio": "audio"}
_REFUSALS = (ValueError, TypeError, KeyError, PipelineException)  # how pipelines refuse an argument


class TaskEngine(ModelEngine[Run]):
    def __init__(self, options: TaskOptions, threads: int) -> None:
        super().__init__(options, threads)
        config, _ = PreTrainedConfig.get_config_dict(options.model, **self.load_kwargs)
        task = self._task = options.task or _inferred(config)
        with LOADING:
            stock = self._load(options.model)
            model = self.model = stock.model
            check_head(model, config.get("architectures") or [], task)
            self._random_pooler = check_weights(model, options.model, self.load_kwargs, task)
        model.register_forward_hook(_check_output)
        self._attention = model.config._attn_implementation
        self._vocabulary = _vocabulary(model)
        self._arguments = Arguments(task, stock)
        text = model.config.get_text_config()
        limits = (
            getattr(stock.tokenizer, "model_max_length", None),
            getattr(text, "max_position_embeddings", None),
        )
        self._most_tokens = min((n for n in limits if n and n > 0), default=2**31)

        self._generators = global_generators(self.device)
        padders = (getattr(model, "generation_config", None), text, stock.tokenizer)
        pad_tokens = (getattr(each, "pad_token_id", None) for each in padders)
        pad_token = next((token for token in pad_tokens if token is not None), 0)
        self._merger = Merger(task, pad_token, self._generators)
        intercept(model, "forward", "forward")
        if model.can_generate():
            intercept(model, "generate", "generate")
        if model.config.model_type == "whisper" and model.can_generate():
            # It is called for each window of a long clip, so others get turns in between.
            intercept(model.get_encoder(), "forward", "encoder", inside="generate")
            skip_silence(model)

        self.limits = Limits(options.max_batch_size, spare=spare_slots(options.max_batch_size))
        merges = task not in UNMERGED
        self.ready = Ready(
            self._arguments.signature,
            "merged" if merges else "exclusive",
            f"{task}; " + ("requests share the model's calls" if merges else "one call at a time"),
            self.revision,
            weight_bytes([model]),
            shares_threads=self.device.type == "cpu",
            schemas=self._arguments.schemas,
            makes=_MAKES.get(task, ""),
        )

    def _load(self, model: str) -> Any:
        rest = dict(self.load_kwargs)
        own = {k: rest.pop(k) for k in ("revision", "token", "trust_remote_code") if k in rest}
        device = None if "device_map" in rest else self.device
        dtype = self.dtype or "auto"
        return pipeline(self._task, model, device=device, dtype=dtype, model_kwargs=rest, **own)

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
        job.state = Run(functools.partial(self._arguments.call, named), seed, self._generators)
        job.state.windowed = long
        self._advance(job)
        if job.error:
            self.close(job)
            raise job.error

    def step(self, jobs: list[Job[Run]]) -> None:
        calls = [job.state.call for job in jobs if job.state.call]
        outputs = self._merger.merged(calls) if len(jobs) > 1 else [None]
        for job, output in zip(jobs, outputs, strict=True):
            self._advance(job, output)

    def close(self, job: Job[Run]) -> None:
        job.state.cancel()

    def _advance(self, job: Job[Run], output: Any = None) -> None:
        """Raises nothing, as the others in its step cannot take that step again."""
        run = job.state
        try:
            self._resume(run, output)
            if isinstance(run.failure, _REFUSALS):
                raise InvalidRequest(f"{type(run.failure).__name__}: {run.failure}")
            if run.failure:
                raise run.failure
            if run.call is None:
                if isinstance(run.result, dict):  # such as a sound, which `generate` may have made
                    require_finite(run.result, "the output")
                job.output = {"value": run.result} | _picked(run.result)
            elif run.windowed and run.call.part == "generate":
                job.need = Need()
            else:
                self._check_tokens(job, run.call.arguments.get("input_ids"))
                job.need = Need(self._merger.key(run.call))
        except Exception as error:
            job.error = error

    def _resume(self, run: Run, output: Any) -> None:
        """For word timestamps, Whisper switches the shared model to eager attention for good."""
        self._use_attention(run.attention or self._attention)
        run.advance(output)
        run.attention = self.model.config._attn_implementation
        self._use_attention(self._attention)

    def _use_attention(self, name: str) -> None:
        if self.model.config._attn_implementation != name:
            self.model.config._attn_implementation = name

    def _check_tokens(self, job: Job[Run], tokens: Any) -> None:
        length, most = 0 if tokens is None else tokens.shape[-1], self._most_tokens
        if length > most:
            raise InvalidRequest(f"the text has {length} tokens, and the model reads {most}")
        # On a GPU, an index beyond the embeddings would end every request of the process.
        if length and self._vocabulary and (highest := int(tokens.max())) >= self._vocabulary:
            raise InvalidRequest(
                f"the text has the token {highest}, and the model's token ids are below "
                f"{self._vocabulary}"
            )
        given = job.params | job.inputs
        allowed = given.get("truncation") or given.get("stride") is not None
        if length == most and self._task in CUTTING and not allowed:
            stride = ", or `stride` to read it all" * (self._task == "token-classification")
            raise InvalidRequest(
                f"the text fills the model's {most} tokens, and any more of it would be cut; "
                f"set `truncation` to allow that{stride}"
            )


def _vocabulary(model: Any) -> int | None:
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        table = None
    stated = getattr(model.config.get_text_config(), "vocab_size", None)
    return max(stated or 0, getattr(table, "num_embeddings", 0)) or None


def _inferred(config: dict[str, Any]) -> str:
    (name, *_) = config.get("architectures") or ["this model"]
    if task := task_of(config):
        return task
    if name.endswith("Model") and "LMHead" not in name and "vocab_size" in config:
        return "feature-extraction"
    raise ConfigError(f"task: it cannot be told for {name}, so give it")


def _check_output(model: Any, args: Any, output: Any) -> None:
    """Looks at the forward, since a pipeline turns NaN into a label, a mask or a token."""
    named = output if isinstance(output, dict) else dict(enumerate(tensors_of(output)[:1]))
    for index, (name, value) in enumerate(named.items()):
        if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
            continue
        if index == 0 or str(name).startswith(("logits", "pred", "pooler")):
            # Minus infinity may ban a class.
            checked = value.amax() if "logits" in str(name) else torch.stack(value.aminmax())
            require_finite(checked, f"the model's {name or 'output'}")


def _picked(value: Any) -> dict[str, Any]:
    """From a pipeline's only result, or from its best."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = max(value, key=lambda each: each.get("score") or 0)
    if not isinstance(value, dict):
        return {}
    picked: dict[str, Any] = {}
    for name in ("text", "generated_text", "answer"):
        if isinstance(text := value.get(name), str):
            picked["text"] = text.strip()
    if "sequence" in value and "labels" in value:
        value = {"label": value["labels"][0], "score": value["scores"][0]}
    if isinstance(score := value.get("score"), float) and (picked or "label" in value):
        picked |= {"label": value.get("label"), "score": score}
    if isinstance(rate := value.get("sampling_rate"), int):
        picked["audio"] = Audio(value["audio"], rate)
    return picked
