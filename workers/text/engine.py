"""The text engine. A step is one forward for all running requests, prefills and decodes alike."""

from collections.abc import Collection
from functools import partial
from typing import Any

import psutil
import torch
from msgspec import structs
from transformers import AutoTokenizer, PreTrainedConfig

from ...stages.options.schemas import text_arguments
from ...stages.types.text import TextOptions, TextRequest
from ...transport.errors import ConfigError, InvalidRequest
from ..model.control.engine import ControlledEngine
from ..model.control.lora import Loras, Selection
from ..model.control.parameters import Modules
from ..model.engine import LOADING
from ..model.linear import prepack, unpack
from ..model.native.library import start_loading
from ..model.quantize import Quantizer
from ..ranks.process_group import agreed
from ..runtime.engine import Job
from ..runtime.scheduler import Limits, Need
from .builder import GenerationBuilder
from .generation_config import apply_overrides
from .input.preparation import PREPARING, Preparation
from .input.processor import MediaProcessor
from .input.prompt import PromptEncoder
from .loading import located, model_class, naming_bad_gguf, thinker_kwargs, why_it_cannot_generate
from .lora import load_adapter
from .output.generation import Generation
from .output.sampling import sample
from .parallel import distributed_config
from .runners.encoders import DEFAULT_CACHE_BYTES, Encoders
from .runners.handover import export_cache
from .runners.modes import choose_mode
from .sequence import Sequence


class TextEngine(ControlledEngine[Generation]):
    """Serves a causal, encoder-decoder or multimodal model with continuous batching."""

    downloads_only_at_load = True
    _loras: Loras

    def __init__(self, options: TextOptions, threads: int) -> None:
        super().__init__(options, threads)
        if self.device.type == "cpu" and self.dtype == torch.float32:
            start_loading()
        source, file = located(options.model, self.load_kwargs)
        options = self._options = structs.replace(options, model=source)
        self.load_kwargs |= file
        hub = self.hub_kwargs | file | {"trust_remote_code": self.load_kwargs["trust_remote_code"]}
        with naming_bad_gguf(file):
            tokenizer = AutoTokenizer.from_pretrained(source, **hub)
        with LOADING:
            config, _ = PreTrainedConfig.get_config_dict(source, **hub)
            self._quantizer = Quantizer(options.quantization, config, self.device, self.dtype)
            self._class = model_class(options, config, hub["trust_remote_code"])
            self.load_kwargs |= thinker_kwargs(source, config, hub, tokenizer.eos_token_id)
            if options.rank_count > 1:
                self.load_kwargs["distributed_config"] = distributed_config(options, hub)
            model = self.model = self._load()
            media = MediaProcessor(options, hub, model, self._class)
        apply_overrides(model.generation_config, options.generation_config)
        encoder = self._encoder = PromptEncoder(model, tokenizer, media, options)
        prepack(model)
        mode = choose_mode(model, encoder, options)
        self._loras = Loras(options, {"": model}, partial(load_adapter, model))

        runner = self._runner = mode.runner
        self._set_kv_budget()
        self._builder = GenerationBuilder(model, encoder, mode)
        if options.encoder_cache_memory and not media.encodes_alone:
            raise ConfigError("encoder_cache_memory: has no effect, as no encoder is cached")
        self._encoders = Encoders(runner, int(options.encoder_cache_memory or DEFAULT_CACHE_BYTES))
        self._preparation = Preparation()
        self._sequences: dict[int, Sequence] = {}
        self.limits = Limits(1, runner.rows_per_step(), fits=self._fits)
        self._set_batch_size(1 if mode.name == "exclusive" else options.max_batch_size)
        self.methods = {
            "kv_cache_bytes": runner.held_bytes,
            "encoder_cache_bytes": self._encoders.held_bytes,
        }

        reason = "; ".join(filter(None, (self._refusal, mode.reason, *media.failures)))
        schemas = text_arguments(TextRequest, options.template_fields, media.kinds)
        self._set_ready(
            options.signature(), mode.name, reason, takes_lora=options.takes_lora, schemas=schemas
        )
        self._take_control({"": model})

    def open(self, job: Job[Generation]) -> None:
        request = self._options.parse(job.params | job.inputs)
        if self._refusal and (request.max_tokens != 0 or request.return_kv_cache):
            raise InvalidRequest(self._refusal)
        lora = self._loras.select(request.lora)
        job.adapters = frozenset(dict(lora))
        prompt = self._builder.prompt(job, request, self._identity(lora))
        if not callable(prompt):
            self._begin(job, request, prompt)
        elif self._runner.decoding and self._options.rank_count == 1:  # Ranks must keep in step.
            self._preparation.start(job.id, prompt)
            job.state, job.need = None, PREPARING  # type: ignore[assignment]
        else:
            self._begin(job, request, self._preparation.make(prompt))

    def step(self, jobs: list[Job[Generation]]) -> None:
        if jobs[0].id in self._preparation:
            self._take_prepared(jobs)
            return
        for job in jobs:
            if not job.state.holds_adapters:
                self._loras.acquire(job.state.sequence.adapters)
                job.state.holds_adapters = True
        self._loras.activate(jobs[0].state.sequence.adapters)
        with torch.inference_mode():
            if jobs[0].state.sequence.unencoded:
                self._encoders.step([job.state.sequence for job in jobs])
                for job in jobs:
                    job.need = self._need(job)
                return
            rows = self._runner.forward([job.state.sequence for job in jobs])
            ready = {job: row for job, row in zip(jobs, rows, strict=True) if row is not None}
            tokens = self._sample({job: row for job, row in ready.items() if job.state.samples})
            for job in (job for job in jobs if job.error is None):
                try:
                    if job in ready and job.state.advance(ready[job], tokens.get(job)):
                        job.output = self._output(job, ready[job])
                    else:
                        job.need = self._need(job)
                except Exception as error:
                    job.error = error
        self.limits.rows_per_step = self._runner.rows_per_step()

    def preempt(self, job: Job[Generation]) -> None:
        if job.id in self._sequences:
            self._release(job)
            job.need = self._need(job)

    def close(self, job: Job[Generation]) -> None:
        self._preparation.cancel(job.id)
        if self._sequences.pop(job.id, None):
            self._release(job)

    def mark(self, job: Job[Generation]) -> int:
        tokens = job.state.sequence.tokens
        return hash((len(tokens), *tokens[-1:]))

    def shut_down(self) -> None:
        self._preparation.shut_down()

    def _begin(self, job: Job[Generation], request: TextRequest, prompt: Sequence) -> None:
        job.state = self._builder.build(job, request, self._loras.select(request.lora), prompt)
        job.need = self._need(job)
        self._sequences[job.id] = job.state.sequence

    def _take_prepared(self, jobs: list[Job[Generation]]) -> None:
        self._preparation.wait([job.id for job in jobs], hurry=bool(self._runner.decoding))
        for job in jobs:
            try:
                if prompt := self._preparation.take(job.id):
                    self._begin(job, self._options.parse(job.params | job.inputs), prompt)
            except Exception as error:
                job.error = error

    def _need(self, job: Job[Generation]) -> Need:
        return self._encoders.need(job.state.sequence) or self._runner.need(job.state.sequence)

    def _fits(self, ids: Collection[int]) -> bool:
        return self._runner.fits([self._sequences[id] for id in ids if id in self._sequences])

    def _release(self, job: Job[Generation]) -> None:
        self._encoders.release(job.state.sequence)
        self._runner.release(job.state.sequence)
        self.limits.rows_per_step = self._runner.rows_per_step()
        if job.state.holds_adapters:
            self._loras.release(job.state.sequence.adapters)
            job.state.holds_adapters = False

    def _sample(self, rows: dict[Job[Generation], torch.Tensor]) -> dict[Job[Generation], int]:
        """Return each job's next token. A job whose bans raise gets that error."""
        if not rows:
            return {}
        try:
            logits = torch.stack(list(rows.values())).float()
            for job, own in zip(rows, logits, strict=True):
                try:
                    job.state.restrict(own)
                except Exception as error:
                    job.error = error
            samplers = [job.state.sampler for job in rows]
            tokens = sample(logits, samplers, self.model.generation_config)
        except Exception:  # The jobs will take this step again, but the runner has moved on.
            for job in rows:
                self.preempt(job)
            raise
        return dict(zip(rows, tokens, strict=True))

    def _output(self, job: Job[Generation], logits: torch.Tensor) -> dict[str, Any]:
        """Return the job's output, with the fields and warnings that depend on the engine."""
        output, sequence = job.state.output(), job.state.sequence
        output["weight_version"] = self._weights.version
        job.used_seed = bool(job.settled_params["temperature"] or output["tool_calls"])
        if sequence.dropped_messages:
            output["dropped_messages"] = sequence.dropped_messages
        wanted, count = job.settled_params["max_tokens"], len(output["token_ids"])
        forced_eos = self.model.generation_config.forced_eos_token_id  # Forced at `max_tokens`.
        if len(sequence.tokens) == sequence.size and output["token_ids"][-1:] == [forced_eos]:
            output["finish_reason"] = "length"
        if output["finish_reason"] == "length" and (wanted is None or count < wanted):
            job.warnings.append(f"the text was cut at max_model_len ({sequence.size} tokens)")
        if job.state.answer.problem:
            job.warnings.append(job.state.answer.problem)
        if job.state.request.return_kv_cache:
            identity = self._identity(sequence.adapters)
            output["kv_cache"] = export_cache(self._runner, sequence, logits, identity)
        return output

    def _identity(self, lora: Selection) -> str:
        """Describe everything that a KV cache depends on, apart from its tokens."""
        adapters = "".join(f" with {adapter.path} at {float(scale)}" for adapter, scale in lora)
        return f"{self.revision} (weight version {self._weights.version}){adapters}"

    def _set_kv_budget(self) -> None:
        """Bound the KV's bytes, and so a request's tokens. All ranks use the smallest budget."""
        budget = int(self._options.kv_cache_memory or -agreed(-self._free_memory()) // 4)
        self._runner.set_budget(budget)
        if (longest := self._runner.longest()) < (self._options.max_model_len or 2):
            raise ConfigError(
                f"kv_cache_memory: {budget} bytes hold {longest} tokens, and one request may "
                f"need {self._encoder.max_length}; raise it, or lower max_model_len"
            )
        self._encoder.max_length = min(self._encoder.max_length, longest)

    def _free_memory(self) -> int:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.get_memory_info(self.device)[0]
        return min(psutil.virtual_memory().available, 16 * 2**30)

    def _load(self) -> Any:
        """Load the model, and set `_refusal` if it can give only hidden states."""
        kwargs = self._quantizer.load_kwargs | self.load_kwargs
        dtype = "auto" if self._quantizer.any_dtype else self.dtype or "auto"
        with naming_bad_gguf(kwargs):
            model, loading_info = self._class.from_pretrained(
                self._options.model, dtype=dtype, output_loading_info=True, **kwargs
            )
        why = why_it_cannot_generate(model, loading_info)
        self._refusal = why and (
            f"the model cannot write text: {why}. Use it in a task stage, or ask only for "
            "`hidden_states` with `max_tokens: 0`"
        )
        self._quantizer.quantize(model)
        placed = kwargs.keys() & {"device_map", "distributed_config"}
        return model if placed else model.to(self.device)

    def _load_again(self) -> Modules:
        return {"": self._load()}

    def _let_go(self) -> None:
        self._runner.drop()
        self._encoders.drop()
        unpack(self.model)

    def _take_up(self) -> None:
        prepack(self.model)

    def _reserve_kv_cache(self) -> None:
        self._runner.reserve()
