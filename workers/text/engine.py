"""The text engine. A step is one forward for all running requests, prefills and decodes alike."""

from functools import partial
from typing import Any

import psutil
import torch
from transformers import AutoTokenizer

from ...stages.options.schemas import text_arguments
from ...stages.types.text import TextOptions, TextRequest
from ...transport.errors import ConfigError, InvalidRequest
from ..model.control.engine import ControlledEngine
from ..model.control.lora import Loras, Selection
from ..model.control.parameters import Modules
from ..model.engine import LOADING
from ..ranks.process_group import agreed
from ..runtime.engine import Job
from ..runtime.scheduler import Limits
from .builder import GenerationBuilder
from .generation_config import apply_overrides
from .input.prompt import PromptEncoder
from .linear import prepack, unpack
from .loading import load_vision, model_class, why_it_cannot_generate
from .lora import load_adapter
from .output.generation import Generation
from .parallel import distributed_config
from .runners.handover import export_cache
from .runners.modes import choose_mode
from .runners.slots import Slots


class TextEngine(ControlledEngine[Generation]):
    """Serves a causal, encoder-decoder or vision-language model with continuous batching."""

    def __init__(self, options: TextOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        hub = self.hub_kwargs | {"trust_remote_code": self.load_kwargs["trust_remote_code"]}
        tokenizer = AutoTokenizer.from_pretrained(options.model, **hub)
        with LOADING:
            self._class = model_class(options, hub)
            if options.rank_count > 1:
                self.load_kwargs["distributed_config"] = distributed_config(options, hub)
            model = self.model = self._load()
            vision = load_vision(options, hub, self._class, model)
        apply_overrides(model.generation_config, options.generation_config)
        encoder = self._encoder = PromptEncoder(model, tokenizer, vision, options)
        prepack(model)
        mode = choose_mode(model, encoder)
        self._loras = Loras(options, {"": model}, partial(load_adapter, model))

        capacity = self._kv_capacity(mode.token_bytes(model))
        encoder.max_length = min(encoder.max_length, capacity)
        slots = self._slots = Slots(capacity)
        self._runner = mode.runner(model, options, slots)
        self._builder = GenerationBuilder(model, encoder, mode)
        self.limits = Limits(1, self._runner.rows_per_step(), capacity)
        self._set_batch_size(options.max_batch_size if mode.interleaves else 1)
        # Only the mode `packed` keeps its KV in the slots.
        self.methods = {"kv_cache_bytes": lambda: slots.cache.held_bytes() if mode.layout else None}

        no_images = f"it takes no images: {vision.refusal}" if vision.failed else ""
        reason = "; ".join(filter(None, (self._refusal, mode.reason, no_images)))
        schemas = text_arguments(TextRequest, options.template_fields, not vision.refusal)
        self._set_ready(
            options.signature(), mode.name, reason, takes_lora=options.takes_lora, schemas=schemas
        )
        self._take_control({"": model})

    def open(self, job: Job[Generation]) -> None:
        request = self._options.parse(job.params | job.inputs)
        if self._refusal and (request.max_tokens != 0 or request.return_kv_cache):
            raise InvalidRequest(self._refusal)
        lora = self._loras.select(request.lora)
        job.state = self._builder.build(job, request, lora, self._identity(lora))
        job.size = min(job.size, self._slots.capacity)  # A search with many beams then runs alone.
        job.adapters = frozenset(dict(lora))
        job.need = self._runner.need(job.state.sequence)

    def step(self, jobs: list[Job[Generation]]) -> None:
        for job in jobs:
            if not job.state.holds_adapters:
                self._loras.acquire(job.state.sequence.adapters)
                job.state.holds_adapters = True
        self._loras.activate(jobs[0].state.sequence.adapters)
        with torch.inference_mode():
            rows = self._runner.forward([job.state.sequence for job in jobs])
            for job, logits in zip(jobs, rows, strict=True):
                try:
                    if logits is not None and job.state.advance(logits):
                        job.output = self._output(job, logits)
                    else:
                        job.need = self._runner.need(job.state.sequence)
                except Exception as error:
                    job.error = error
        self.limits.rows_per_step = self._runner.rows_per_step()

    def close(self, job: Job[Generation]) -> None:
        self._runner.release(job.state.sequence)
        self.limits.rows_per_step = self._runner.rows_per_step()
        if job.state.holds_adapters:
            self._loras.release(job.state.sequence.adapters)

    def mark(self, job: Job[Generation]) -> int:
        tokens = job.state.sequence.tokens
        return hash((len(tokens), *tokens[-1:]))

    def _output(self, job: Job[Generation], logits: torch.Tensor) -> dict[str, Any]:
        """Return the job's output, with the fields and warnings that depend on the engine."""
        output, sequence = job.state.output(), job.state.sequence
        output["weight_version"] = self._weights.version
        short = len(output["token_ids"]) < job.settled_params["max_tokens"]
        forced_eos = self.model.generation_config.forced_eos_token_id  # Forced at `max_tokens`.
        if not short and output["token_ids"][-1:] == [forced_eos]:
            output["finish_reason"] = "length"
        if output["finish_reason"] == "length" and short:
            limit = self._encoder.max_length
            job.warnings.append(f"the text was cut at max_model_len ({limit} tokens)")
        if job.state.request.return_kv_cache:
            identity = self._identity(sequence.adapters)
            output["kv_cache"] = export_cache(self._runner, sequence, logits, identity)
        return output

    def _identity(self, lora: Selection) -> str:
        """Describe everything that a KV cache depends on, apart from its tokens."""
        adapters = "".join(f" with {adapter.path} at {float(scale)}" for adapter, scale in lora)
        return f"{self.revision} (weight version {self._weights.version}){adapters}"

    def _kv_capacity(self, token_bytes: int) -> int:
        """Return how many tokens the KV budget holds. All ranks use the smallest rank's budget."""
        budget = int(self._options.kv_cache_memory or -agreed(-self._free_memory()) // 4)
        if (capacity := budget // token_bytes) < (self._options.max_model_len or 2):
            raise ConfigError(
                f"kv_cache_memory: {budget} bytes hold {capacity} tokens, and one request may "
                f"need {self._encoder.max_length}; raise it, or lower max_model_len"
            )
        return capacity

    def _free_memory(self) -> int:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.get_memory_info(self.device)[0]
        return min(psutil.virtual_memory().available, 16 * 2**30)

    def _load(self) -> Any:
        """Load the model, and set `_refusal` if it can give only hidden states."""
        kwargs = self.load_kwargs
        model, loading_info = self._class.from_pretrained(
            self._options.model, dtype=self.dtype or "auto", output_loading_info=True, **kwargs
        )
        why = why_it_cannot_generate(model, loading_info)
        self._refusal = why and (
            f"the model cannot write text: {why}. Use it in a task stage, or ask only for "
            "`hidden_states` with `max_tokens: 0`"
        )
        placed = kwargs.keys() & {"device_map", "distributed_config"}
        return model if placed else model.to(self.device)

    def _load_again(self) -> Modules:
        return {"": self._load()}

    def _let_go(self) -> None:
        self._slots.drop()
        unpack(self.model)

    def _take_up(self) -> None:
        prepack(self.model)

    def _reserve_kv_cache(self) -> None:
        self._slots.reserve()
