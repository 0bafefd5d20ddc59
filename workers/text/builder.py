"""Checks an arriving request against the model, and builds its `Generation`."""

import math
from functools import partial
from typing import Any

from ...stages.types.text import TextRequest
from ...transport.errors import InvalidRequest
from ..model.control.lora import Selection
from ..runtime.engine import Job
from .answer_builder import AnswerBuilder
from .generation_config import default_max_tokens, has_processors, prevents_beam_search
from .input.fitting import fitted
from .input.prompt import PromptEncoder
from .output.generation import Generation
from .output.processors import Processors
from .output.sampling import Sampler
from .runners.handover import import_cache
from .runners.modes import Mode
from .runners.packed_probe import Layout
from .sequence import BeamSearch, Prompt, Sequence, decoder_sequence


class GenerationBuilder:
    """Combines each request with the model's defaults, and refuses what the mode cannot serve."""

    def __init__(self, model: Any, encoder: PromptEncoder, mode: Mode) -> None:
        self._model = model
        self._encoder = encoder
        self._mode = mode
        self._seq2seq = model.config.is_encoder_decoder
        self._config = model.generation_config
        self._has_processors = has_processors(self._config)
        self._longest_whole = mode.runner.longest(whole=True)
        self._answers = AnswerBuilder(model, encoder)

    def prompt(self, job: Job[Generation], request: TextRequest, identity: str) -> Prompt:
        """Return the request's prompt, or the slow call that makes one with media.

        `identity` names the weights from which a given `kv_cache` must come."""
        if request.return_kv_cache:
            self._cache_layout("return_kv_cache")
        if request.kv_cache is None:
            prepare = partial(self._encoder.prepare, arguments=job.params | job.inputs)
            return fitted(request, prepare, self._encoder.max_length)
        layout = self._cache_layout("kv_cache")
        return import_cache(request.kv_cache, layout, self._encoder.vocab_size, identity)

    def build(
        self, job: Job[Generation], request: TextRequest, lora: Selection, prompt: Sequence
    ) -> Generation:
        """Build the job's state, and set its settled parameters."""
        encoder = self._encoder
        wanted, limit = self._max_tokens(request, prompt), encoder.max_length
        prompt.returns_cache = request.return_kv_cache
        if prompt.needs_whole_cache:
            limit = min(limit, self._longest_whole)
        encoder.check(prompt, limit, room=0 if self._seq2seq or wanted == 0 else 1)
        self._check(request, prompt)
        constrained = bool(request.choices) or request.constrained
        sequence = decoder_sequence(self._model, prompt, constrained) if self._seq2seq else prompt
        sequence.dropped_messages = prompt.dropped_messages
        room = min(limit if wanted is None else wanted, limit - sequence.prompt_length)
        answer, room = self._answers.build(request, prompt, room)
        sequence.size, sequence.ended = sequence.prompt_length + room, not room
        sequence.ignore_eos, sequence.adapters = request.ignore_eos, lora
        sequence.hidden_layers = request.hidden_states or []
        sequence.cache_salt = job.cache_salt
        # Equal tokens do not imply equal KV if media, embeddings or another stage produced it.
        if sequence.plain and encoder.options.prefix_reuse:
            sequence.cache_key = lora, job.cache_salt
        sampler = Sampler(request, sequence, self._config, encoder.vocab_size)
        job.settled_params = sampler.settled | {"max_tokens": wanted}
        job.warnings += [*prompt.warnings, *answer.warnings]
        logprobs = self._answers.token_logprobs() if request.token_logprobs else None
        generation = Generation(
            request, sequence, sampler, answer, job.outlet, token_logprobs=logprobs
        )
        if room and (self._config.num_beams or 1) > 1:
            sequence.search = self._beam_search(job, request, sampler)
        if sequence.search:  # `generate` gives some encoders a copy of each item for each beam.
            sequence.unencoded = []
        if self._has_processors and room and not sequence.search:
            penalty, sampler.repetition_penalty = sampler.repetition_penalty, 1
            generation.processors = Processors(self._model, request, sequence, penalty)
        return generation

    def _cache_layout(self, name: str) -> Layout:
        """Return the KV's layout, or refuse the parameter `name` if it cannot be handed over."""
        if self._encoder.options.parallel.tensor > 1:
            why = "cannot go with `parallel.tensor`: each rank holds only its own heads"
        elif (layout := self._mode.layout) is None:
            why = f"it needs the mode `packed`, and this model runs as `{self._mode.name}`"
        elif layout.head_shapes[2:] != layout.head_shapes[:-2]:  # Each layer, and the one before.
            why = "the model's layers differ in shape"
        else:
            return layout
        raise InvalidRequest(f"{name}: {why}")

    def _max_tokens(self, request: TextRequest, prompt: Sequence) -> int | None:
        if request.max_tokens is not None:
            return request.max_tokens
        if self._seq2seq:  # The decoder starts with one token, and has no context to fill.
            return default_max_tokens(self._config, 1, math.inf)
        return default_max_tokens(self._config, prompt.prompt_length, self._encoder.max_length)

    def _check(self, request: TextRequest, prompt: Sequence) -> None:
        """Refuse tensor inputs and outputs that this model or its mode cannot serve."""
        layout = self._mode.layout
        if prompt.embeds is not None and layout and not layout.takes_embeds:
            raise InvalidRequest("prompt_embeds: the model needs token ids; give a `prompt`")
        if request.top_logprobs > (most := self._encoder.vocab_size):
            raise InvalidRequest(f"top_logprobs: the model has only {most} tokens")
        if request.hidden_states:
            if prompt.inputs and not layout:
                raise InvalidRequest("hidden_states: with media, they need the mode `packed`")
            owner = self._model.get_encoder() if self._seq2seq else self._model
            count = owner.config.get_text_config().num_hidden_layers + 1
            if not all(-count <= layer < count for layer in request.hidden_states):
                raise InvalidRequest(f"hidden_states: expected layers from {-count} to {count - 1}")

    def _beam_search(
        self, job: Job[Generation], request: TextRequest, sampler: Sampler
    ) -> BeamSearch | None:
        """Return the generation config's beam search, or warn if the request rules it out."""
        beams, tokenizer = self._config.num_beams, self._encoder.tokenizer
        if name := prevents_beam_search(request):
            job.warnings.append(f"`{name}` takes one beam, in place of the model's {beams} beams")
            return None
        # `generate` would build a table over all tokens for each new list of stop strings.
        stops = {"tokenizer": tokenizer} if request.stop is None else {"stop_strings": None}
        return BeamSearch(sampler.as_arguments() | stops, request.seed or 0)
