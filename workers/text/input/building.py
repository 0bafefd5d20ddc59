"""Checks an arriving request against the model, and sets it up."""

from typing import Any

import torch

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ...model.control.lora import Selection
from ...runtime.engine import Job
from ..generation_config import against_beams, default_max_tokens
from ..output.answer import THINK, Answer, FreeAnswer
from ..output.choices import ChosenAnswer, Tries
from ..output.generation import Generation
from ..output.grammar import Grammars
from ..output.sampling import Sampler
from ..runners.modes import Mode
from ..runners.packed import PackedRunner
from ..sequence import Runner, Search, Sequence, decoder_start
from .kv_cache import Handover
from .prompt import Prompt, Prompter


class Intake:
    def __init__(
        self, model: Any, tokenizer: Any, prompter: Prompter, mode: Mode, runner: Runner
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._prompter = prompter
        self._mode = mode
        self._runner = runner
        self._paired = model.config.is_encoder_decoder
        self._generation = model.generation_config
        eos = self._generation.eos_token_id
        self._eos = frozenset(eos if isinstance(eos, list) else [] if eos is None else [eos])
        self._special = frozenset(tokenizer.all_special_ids)
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._tries = Tries(tokenizer, self._vocabulary)
        self._grammars = Grammars(tokenizer, self._eos)

    def begin(
        self, job: Job[Generation], request: TextRequest, lora: Selection, identity: str
    ) -> Generation:
        if request.return_kv_cache:
            self.handover("return_kv_cache")
        if request.kv_cache is None:
            prompt = self._prompter.encode(request, job.params | job.inputs)
        else:
            prompt = self.handover().take(request.kv_cache, identity)
        wanted = self._max_tokens(request, prompt)
        self._prompter.check(prompt, room=0 if self._paired else min(wanted, 1))
        self._check(request, prompt)
        sequence = self._sequence(request, prompt)
        room = min(wanted, self._prompter.length - sequence.prompt_length)
        answer, room = self._answer(request, prompt, room)
        sequence.size += room
        sequence.ignore_eos, sequence.adapters, sequence.ended = request.ignore_eos, lora, not room
        sequence.layers, sequence.salt = request.hidden_states or [], job.cache_salt
        sampler = Sampler(request, self._generation, self._vocabulary)
        job.size = len(prompt.tokens) + room
        job.settled_params = sampler.settled | {"max_tokens": wanted}
        job.warnings += answer.warnings
        if room and (self._generation.num_beams or 1) > 1:
            sequence.search = self._search(job, request, sampler)
        return Generation(request, sequence, prompt, sampler, answer, lora, job.outlet)

    def _max_tokens(self, request: TextRequest, prompt: Prompt) -> int:
        if request.max_tokens is not None:
            return request.max_tokens
        counted, context = (
            (1, None) if self._paired else (len(prompt.tokens), self._prompter.length)
        )
        if (most := default_max_tokens(self._generation, counted, context)) < 1:
            raise InvalidRequest(
                "max_tokens: give it, since the model's generation config leaves no room for an "
                f"answer to {counted} tokens (see its max_length and max_new_tokens)"
            )
        return most

    def _search(
        self, job: Job[Generation], request: TextRequest, sampler: Sampler
    ) -> Search | None:
        beams = self._generation.num_beams
        if name := against_beams(request):
            job.warnings.append(f"`{name}` takes one beam, in place of the model's {beams} beams")
            return None
        job.size *= beams
        # `generate` would build a table over all tokens for each new list of stop strings.
        stops = {"tokenizer": self._tokenizer} if request.stop is None else {"stop_strings": None}
        return Search(sampler.as_arguments() | stops, request.seed or 0)

    def handover(self, name: str = "kv_cache") -> Handover:
        if refusal := self._mode.cache_refusal:
            raise InvalidRequest(f"{name}: {refusal}")
        assert isinstance(self._runner, PackedRunner) and self._mode.layout
        return Handover(self._runner, self._mode.layout, self._vocabulary)

    def _check(self, request: TextRequest, prompt: Prompt) -> None:
        layout = self._mode.layout
        if prompt.embeds is not None and layout and not layout.takes_embeds:
            raise InvalidRequest("prompt_embeds: the model needs its tokens' ids as well")
        if request.top_logprobs > self._vocabulary:
            raise InvalidRequest(f"top_logprobs: the model has {self._vocabulary} tokens")
        if not request.hidden_states:
            return
        if prompt.inputs and not layout:
            raise InvalidRequest("hidden_states: with images, they need the mode `packed`")
        owner = self._model.get_encoder() if self._paired else self._model
        count = owner.config.get_text_config().num_hidden_layers + 1
        if not all(-count <= layer < count for layer in request.hidden_states):
            raise InvalidRequest(f"hidden_states: expected layers from {-count} to {count - 1}")

    def _sequence(self, request: TextRequest, prompt: Prompt) -> Sequence:
        """With no room for an answer yet."""
        tokens, inputs, embeds = prompt.tokens, prompt.inputs, prompt.embeds
        if self._paired:
            if embeds is not None:
                inputs, embeds = {"inputs_embeds": embeds[None]}, None
            inputs = inputs or {"input_ids": torch.tensor([tokens])}
            tokens = [decoder_start(self._model)]
            forced = self._generation.forced_bos_token_id
            if forced is not None and (request.choices or request.constrained):
                tokens.append(forced)  # no form allows it
        count = len(tokens)
        return Sequence(
            list(tokens), count, count, inputs=inputs, embeds=embeds, prefilled=prompt.prefilled
        )

    def _answer(self, request: TextRequest, prompt: Prompt, room: int) -> tuple[Answer, int]:
        """And the most tokens that it may take."""
        text = self._prompter.ending(prompt)
        if request.choices:
            trie = self._tries.get(request.choices, spaced=not text[-1:].isspace())
            if trie.depth > room:
                raise InvalidRequest(
                    f"choices: the longest has {trie.depth} tokens, and max_tokens and the prompt "
                    f"leave room for {room}"
                )
            return ChosenAnswer(trie), trie.depth
        stop = request.stop
        if stop is None and not request.constrained:
            stop = self._generation.stop_strings
        end = prompt.tokens[-4:] if prompt.continued and not self._paired else []
        free = FreeAnswer(
            self._tokenizer,
            self._special,
            eos=frozenset() if request.ignore_eos else self._eos,
            stop=[stop] if isinstance(stop, str) else stop or [],
            thinking=text.rstrip().endswith(THINK),
            after=[token for token in end if token >= 0 and token not in self._special],
        )
        return self._grammars.answer(request, text, free) if request.constrained else free, room
