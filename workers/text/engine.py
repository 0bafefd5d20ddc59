"""A step is one forward for all running requests, prompts and next tokens alike."""

from typing import Any

import psutil
import torch
from transformers import AutoTokenizer

from ...stages.options.schemas import text_arguments
from ...stages.queue import spare_slots
from ...stages.types.text import TextOptions, TextRequest
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Ready
from ..model.control.engine import ControlledEngine
from ..model.control.lora import Loras, Selection
from ..model.control.parameters import Modules
from ..model.engine import LOADING, weight_bytes
from ..ranks.process_group import agreed
from ..runtime.engine import Job
from ..runtime.scheduler import Limits
from .generation_config import settle
from .input.building import Intake
from .input.prompt import Prompter
from .linear import prepack, unpack
from .loading import load_vision, model_class, why_not_a_writer
from .lora import TextLoader
from .output.generation import Generation
from .parallel import distributed_config
from .runners.modes import choose_mode

ENCODER_TOKENS = 4096  # where the config sets no limit: an encoder's memory grows as their square


class TextEngine(ControlledEngine[Generation]):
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
        settle(model.generation_config, options.generation_config)
        self._forced_end = model.generation_config.forced_eos_token_id  # at `max_tokens`

        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        longest = longest if longest and longest > 0 else None  # XLNet says -1
        if options.max_model_len and longest and options.max_model_len > longest:
            raise ConfigError(f"max_model_len: the model reads at most {longest} tokens")
        unbounded = ENCODER_TOKENS if model.config.is_encoder_decoder else 2**20
        length = options.max_model_len or longest or unbounded
        table = model.get_input_embeddings().weight.shape
        prompter = Prompter(tokenizer, vision, table, options, length)
        prepack(model)
        mode = choose_mode(model, vision, prompter)
        self._loras = Loras(options, {"": model}, TextLoader(model))
        mode.sharded = options.parallel.tensor > 1
        budget = int(options.kv_cache_memory or -agreed(-self._spare_memory()) // 4)
        capacity = self._capacity = budget // mode.token_bytes(model)
        if capacity < (options.max_model_len or 2):
            raise ConfigError(
                f"kv_cache_memory: {budget} bytes hold {capacity} tokens, and one request may "
                f"need {length} (max_model_len)"
            )
        if options.prefill_chunk and mode.name != "packed":
            raise ConfigError(f"prefill_chunk: has no effect in the mode `{mode.name}`")
        self._length = prompter.length = min(length, capacity)
        self._runner = mode.runner(model, options, capacity)
        self._intake = Intake(model, tokenizer, prompter, mode, self._runner)
        at_once = options.max_batch_size if mode.takes_turns else 1
        self.limits = Limits(at_once, self._runner.rows_per_step(), capacity)
        self.limits.spare = spare_slots(at_once) if mode.takes_turns else 0
        self.methods = {"kv_cache_bytes": self._runner.held_bytes}
        reasons = (
            self._refusal,
            mode.reason,
            f"it takes no images: {vision.refusal}" * vision.failed,
        )
        self.ready = Ready(
            options.signature(),
            mode.name,
            "; ".join(filter(None, reasons)),
            self.revision,
            weight_bytes([model]),
            shares_threads=self.device.type == "cpu",
            takes_lora=options.takes_lora,
            schemas=text_arguments(TextRequest, options.template_fields, not vision.refusal),
        )
        self._take_control({"": model})

    def _load(self) -> Any:
        model, report = self._class.from_pretrained(
            self._options.model,
            dtype=self.dtype or "auto",
            output_loading_info=True,
            **self.load_kwargs,
        )
        why = why_not_a_writer(model, report)
        self._refusal = why and (
            f"the model cannot write text: {why}. Use it in a task stage, or ask only for "
            "`hidden_states` with `max_tokens: 0`"
        )
        placed = self.load_kwargs.keys() & {"device_map", "distributed_config"}
        return model if placed else model.to(self.device)

    def _load_again(self) -> Modules:
        return {"": self._load()}

    def _let_go(self) -> None:
        self._runner.drop_cache()
        unpack(self.model)

    def _take_up(self) -> None:
        prepack(self.model)

    def _reserve_kv_cache(self) -> None:
        self._runner.reserve_cache()

    def _spare_memory(self) -> int:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.get_memory_info(self.device)[0]
        return min(psutil.virtual_memory().available, 16 * 2**30)

    def _identity(self, lora: Selection) -> str:
        """Of all that a KV cache depends on, besides its tokens."""
        adapters = "".join(f" with {adapter.path} at {float(scale)}" for adapter, scale in lora)
        return f"{self.revision} (weight version {self._weights.version}){adapters}"

    def open(self, job: Job[Generation]) -> None:
        request = self._options.parse(job.params | job.inputs)
        if self._refusal and (request.max_tokens != 0 or request.return_kv_cache):
            raise InvalidRequest(self._refusal)
        lora = self._loras.select(request.lora)
        job.state = self._intake.begin(job, request, lora, self._identity(lora))
        job.size = min(job.size, self._capacity)  # a search with many beams then runs by itself
        job.adapters = frozenset(dict(lora))
        job.need = self._runner.need(job.state.sequence)

    def step(self, jobs: list[Job[Generation]]) -> None:
        for job in jobs:
            if not job.state.acquired:
                self._loras.acquire(job.state.lora)
                job.state.acquired = True
        self._loras.activate(jobs[0].state.lora)
        self._forward(jobs)
        self.limits.rows_per_step = self._runner.rows_per_step()

    def mark(self, job: Job[Generation]) -> int:
        tokens = job.state.sequence.tokens
        return hash((len(tokens), *tokens[-1:]))

    @torch.inference_mode()
    def _forward(self, jobs: list[Job[Generation]]) -> None:
        rows = self._runner.forward([job.state.sequence for job in jobs])
        for job, logits in zip(jobs, rows, strict=True):
            try:
                if logits is not None and job.state.advance(logits):
                    job.output = self._output(job, logits)
                else:
                    job.need = self._runner.need(job.state.sequence)
            except Exception as error:
                job.error = error

    def _output(self, job: Job[Generation], logits: torch.Tensor) -> dict[str, Any]:
        output = job.state.output()
        output["weight_version"] = self._weights.version
        short = len(output["token_ids"]) < job.settled_params["max_tokens"]
        if not short and output["token_ids"][-1:] == [self._forced_end]:
            output["finish_reason"] = "length"
        if output["finish_reason"] == "length" and short:
            job.warnings.append(f"the text was cut at max_model_len ({self._length} tokens)")
        if job.state.gives_cache:
            identity = self._identity(job.state.lora)
            output["kv_cache"] = self._intake.handover().give(
                job.state.sequence, logits, identity, job.state.continued
            )
        return output

    def close(self, job: Job[Generation]) -> None:
        self._runner.release(job.state.sequence)
        self.limits.rows_per_step = self._runner.rows_per_step()
        if job.state.acquired:
            self._loras.release(job.state.lora)
