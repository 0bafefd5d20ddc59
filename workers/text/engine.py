"""A step is one forward for all running requests, prompts and next tokens alike."""

import logging
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from msgspec import structs
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...stages.text import DEFAULT_MAX_TOKENS, TextOptions, Usage
from ...transport.errors import ConfigError, InvalidRequest, StageError
from ...transport.messages import Ready, TextDelta
from ..control import ControlledEngine
from ..engine import Job
from ..lora import Loras, Selection
from ..model import LOADING, weight_bytes
from ..scheduler import Limits
from ..weights import Modules
from .answer import THINK, Answer, FreeAnswer
from .choices import ChosenAnswer, Tries
from .grammar import Grammars
from .linear import prepack, unpack
from .lora import TextLoader
from .packed import STEP_TOKENS, PackedRunner
from .probe import Unservable, probe
from .prompt import Prompter
from .sampling import Sampler
from .sequence import Runner, Sequence
from .stock import StockRunner, can_take_turns

log = logging.getLogger(__name__)


@dataclass
class Writing:
    sequence: Sequence
    sampler: Sampler
    answer: Answer
    lora: Selection
    acquired: bool = False


class TextEngine(ControlledEngine[Writing]):
    def __init__(self, options: TextOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        where = ("revision", "cache_dir", "token", "subfolder", "local_files_only")
        shared = {k: v for k, v in self.load_kwargs.items() if k in (*where, "trust_remote_code")}
        self._tokenizer = AutoTokenizer.from_pretrained(options.model, **shared)
        with LOADING:
            model = self.model = self._load()
        self._generation = model.generation_config
        eos = self._generation.eos_token_id
        self._eos = frozenset(eos if isinstance(eos, list) else [] if eos is None else [eos])
        self._special = frozenset(self._tokenizer.all_special_ids)
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._tries = Tries(self._tokenizer)
        self._grammars = Grammars(self._tokenizer, self._eos)

        config = model.config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None)
        if options.max_model_len and longest and options.max_model_len > longest:
            raise ConfigError(f"max_model_len: the model reads at most {longest} tokens")
        length = options.max_model_len or longest or 2**20
        prepack(model)
        at_once = options.max_batch_size
        try:
            token_bytes, reason = probe(model, length), ""
        except Unservable as why:
            reason = str(why)
            if not can_take_turns(model):
                at_once, reason = 1, f"{reason}; it serves one request at a time"
            log.warning("each request runs by itself on a stock cache: %s", reason)
            layers, width = getattr(config, "num_hidden_layers", 1), config.hidden_size
            token_bytes = 2 * layers * width * model.dtype.itemsize  # as if no head were shared
        self._loras = Loras(options, {"": model}, TextLoader(model))
        budget = int(options.kv_cache_memory or self._spare_memory() // 4)
        capacity = budget // token_bytes
        if capacity < (options.max_model_len or 2):
            raise ConfigError(
                f"kv_cache_memory: {budget} bytes hold {capacity} tokens, and one request may "
                f"need {length} (max_model_len)"
            )
        self._length = min(length, capacity)
        self._prompter = Prompter(self._tokenizer, options, self._length)
        self._runner: Runner = (
            StockRunner(model) if reason else PackedRunner(model, capacity, options.prefix_reuse)
        )
        self.limits = Limits(at_once, STEP_TOKENS, capacity)
        self.methods = {"kv_cache_bytes": self._runner.held_bytes}
        self.ready = Ready(
            options.signature(),
            "stock" if reason else "packed",
            reason,
            self.revision,
            weight_bytes([model]),
            shares_threads=self.device.type == "cpu",
            takes_lora=options.takes_lora,
        )
        self._take_control({"": model})

    def _load(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(
            self._options.model, dtype=self.dtype or "auto", **self.load_kwargs
        )
        return model if "device_map" in self.load_kwargs else model.to(self.device)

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

    def open(self, job: Job[Writing]) -> None:
        arguments = job.params | job.inputs
        request = self._options.parse(arguments)
        text, tokens = self._prompter.encode(request, arguments)
        sampler = Sampler(request, self._generation, self._vocabulary)
        wanted = request.max_tokens or DEFAULT_MAX_TOKENS
        max_tokens = min(wanted, self._length - len(tokens))
        answer: Answer
        if request.choices:
            trie = self._tries.get(request.choices, spaced=not text[-1:].isspace())
            if trie.depth > max_tokens:
                raise InvalidRequest(
                    f"choices: the longest has {trie.depth} tokens, and max_tokens and the prompt "
                    f"leave room for {max_tokens}"
                )
            answer, max_tokens = ChosenAnswer(trie), trie.depth
        else:
            answer = FreeAnswer(
                self._tokenizer,
                self._special,
                eos=frozenset() if request.ignore_eos else self._eos,
                stop=[request.stop] if isinstance(request.stop, str) else request.stop or [],
                thinking=text.rstrip().endswith(THINK),
            )
            if request.constrained:
                answer = self._grammars.answer(request, text, answer)
                job.warnings += answer.warnings
        sequence = Sequence(tokens, len(tokens), len(tokens) + max_tokens, request.ignore_eos)
        lora = sequence.adapters = self._loras.select(request.lora)
        job.state, job.adapters = Writing(sequence, sampler, answer, lora), frozenset(dict(lora))
        # Text that was streamed before a crash stands, and the model goes on from its tokens. They
        # never include the last, which leaves in one frame with the output.
        for token in job.outlet.tokens if job.outlet else ():
            sampler.skip(answer.allowed())
            self._append(job, token)
        job.size = sequence.size
        job.need = self._runner.need(sequence)
        job.settled_params = sampler.settled | {"max_tokens": wanted}

    def step(self, jobs: list[Job[Writing]]) -> None:
        for job in jobs:
            if not job.state.acquired:
                self._loras.acquire(job.state.lora)
                job.state.acquired = True
        self._loras.activate(jobs[0].state.lora)
        self._forward(jobs)

    @torch.inference_mode()
    def _forward(self, jobs: list[Job[Writing]]) -> None:
        rows = self._runner.forward([job.state.sequence for job in jobs])
        for job, logits in zip(jobs, rows, strict=True):
            try:
                if logits is not None:
                    self._advance(job, logits)
                job.need = self._runner.need(job.state.sequence)
            except Exception as error:
                job.error = error

    def _advance(self, job: Job[Writing], logits: torch.Tensor) -> None:
        job.state.answer.restrict(logits)
        token = job.state.sampler.pick(logits, job.state.sequence, job.state.answer.allowed())
        if job.outlet:
            job.outlet.tokens.append(token)
        self._append(job, token)

    def _append(self, job: Job[Writing], token: int) -> None:
        sequence, answer = job.state.sequence, job.state.answer
        tokens, delta = answer.add(token)
        sequence.tokens += tokens
        if answer.stopped or len(sequence.tokens) >= sequence.size:
            delta += answer.finish()
            job.output = self._output(job, "stop" if answer.stopped else "length")
        if delta and job.outlet:
            job.outlet.emit(TextDelta(delta))

    def _output(self, job: Job[Writing], reason: str) -> dict[str, Any]:
        sequence, answer = job.state.sequence, job.state.answer
        tokens = sequence.tokens[sequence.prompt_length :]
        if answer.thinking:
            raise StageError(
                f"the model was still reasoning after {len(tokens)} tokens, and gave no answer; "
                "raise max_tokens, or turn reasoning off in chat_template_kwargs"
            )
        if reason == "length" and len(tokens) < job.settled_params["max_tokens"]:
            job.warnings.append(f"the text was cut at max_model_len ({self._length} tokens)")
        usage = Usage(sequence.prompt_length, len(tokens), len(sequence.tokens), sequence.reused)
        return {
            "text": answer.text,
            "token_ids": tokens,
            "finish_reason": reason,
            "usage": structs.asdict(usage),
            "seed": job.settled_params["seed"],
            "reasoning": answer.reasoning,
            "weight_version": self._weights.version,
            "json": answer.parsed(),
        }

    def close(self, job: Job[Writing]) -> None:
        self._runner.release(job.state.sequence)
        if job.state.acquired:
            self._loras.release(job.state.lora)
