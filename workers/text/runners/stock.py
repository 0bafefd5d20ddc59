"""The path for any architecture: each request is the model's own `generate`, on its own cache,
parked in a greenlet between tokens."""

import math
from functools import partial
from itertools import count
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor
from transformers import DynamicCache

from ...model.engine import global_generators
from ...model.parking import Resumable
from ...model.tolerance import agrees
from ...runtime.engine import ALONE
from ...runtime.finite import NonFiniteOutput
from ...runtime.scheduler import Need
from ..sequence import (
    STEP_TOKENS,
    Prefilled,
    Search,
    Sequence,
    check_finite,
    placed,
    trial_sequence,
)


class StockRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._calls: dict[Sequence, Resumable] = {}

    def rows_per_step(self) -> int:
        return STEP_TOKENS

    def need(self, sequence: Sequence) -> Need:
        return ALONE

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        (sequence,) = sequences
        if sequence.ended:
            return [read_all(self._model, sequence)]
        if (call := self._calls.get(sequence)) is None:
            call = self._calls[sequence] = self._start(sequence)
        logits = call.resume()
        if logits is not None and not sequence.search:
            check_finite(logits)
        return [logits]

    def _start(self, sequence: Sequence) -> Resumable:
        if sequence.search is None:
            call = Resumable([])
            call.run = partial(self._follow, sequence)
        else:  # `generate` samples from the global generators
            generators = global_generators(self._model.device)
            states = [each.manual_seed(sequence.search.seed).get_state() for each in generators]
            call = Resumable(generators, states)
            call.run = partial(self._search, sequence, sequence.search)
        return call

    def _follow(self, sequence: Sequence) -> None:
        """Hands out each step's scores, and makes `generate` take the token that was picked."""
        positions = count(self._given(sequence)[0])

        def our_choice(seen: Tensor, scores: Tensor) -> Tensor:
            position = next(positions)
            if position == len(sequence.tokens):
                _park(scores[0].cpu())
            chosen = torch.full_like(scores, -math.inf)
            chosen[0, sequence.tokens[position]] = 0
            return chosen

        # The sampler and the answer apply these.
        plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        self._generate(sequence, our_choice, plain | {"stop_strings": None})
        raise RuntimeError("the model's generation config ended `generate` early")

    def _search(self, sequence: Sequence, search: Search) -> Tensor:
        starts: list[int] = []

        def pause(seen: Tensor, scores: Tensor) -> Tensor:
            if scores.isnan().any():
                raise NonFiniteOutput("the logits")
            starts.append(seen.shape[1])
            _park(None)
            return scores

        search.found = self._generate(sequence, pause, search.arguments)[0, starts[0] :].tolist()
        return torch.empty(0)

    def _given(self, sequence: Sequence) -> tuple[int, dict[str, Any]]:
        """The prompt for `generate`, and how many of the sequence's tokens it stands for."""
        if sequence.plain:
            return len(sequence.tokens), {"input_ids": torch.tensor([sequence.tokens])}
        start = 1 if self._model.config.is_encoder_decoder else sequence.prompt_length
        return start, sequence.inputs if sequence.embeds is None else _embedded(sequence.embeds)

    def _generate(self, sequence: Sequence, processor: Any, arguments: dict[str, Any]) -> Any:
        start, given = self._given(sequence)
        prompt = given["input_ids" if "input_ids" in given else "inputs_embeds"]
        given = {"attention_mask": torch.ones(prompt.shape[:2], dtype=torch.long), **given}
        return self._model.generate(
            **placed(given, self._model),
            logits_processor=[processor],
            max_new_tokens=sequence.size - start,
            **arguments,
            **({"eos_token_id": torch.iinfo(torch.int32).max} if sequence.ignore_eos else {}),
        )

    @torch.inference_mode()
    def release(self, sequence: Sequence) -> None:
        if call := self._calls.pop(sequence, None):
            call.throw()

    def held_bytes(self) -> None:
        return None

    def drop_cache(self) -> None:
        """Each request's own has gone with it."""

    reserve_cache = drop_cache


def _park(value: Tensor | None) -> None:
    worker = getcurrent().parent
    assert worker is not None
    worker.switch(value)


def _embedded(rows: Tensor) -> dict[str, Any]:
    return {"inputs_embeds": rows[None]}


def read_all(model: Any, sequence: Sequence) -> Tensor:
    """Keeps the hidden states of a sequence that has ended; its encoder's, if the model has one.
    No logits follow from that."""
    given: dict[str, Any] = {"input_ids": torch.tensor([sequence.tokens])}
    if model.config.is_encoder_decoder:
        reader, given = model.get_encoder(), sequence.inputs
    else:
        reader = model.base_model  # logits for every token would take far more memory
        if sequence.embeds is not None:
            made = given["input_ids"][0, sequence.prompt_length :].to(model.device)
            rows = model.get_input_embeddings()(made)
            given = _embedded(torch.cat([sequence.embeds.to(rows), rows]))
    output = reader(**placed(given, model), output_hidden_states=True)
    sequence.keep_states(output.hidden_states, 0)
    return torch.empty(0)


def prefill(model: Any, sequence: Sequence) -> Prefilled:
    """One stock forward of a prompt with images."""
    next_position = sequence.prompt_length

    def note(decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal next_position
        if (positions := kwargs.get("position_ids")) is not None:
            next_position = int(positions.max()) + 1

    cache = DynamicCache()  # given no config, it keeps what has left a sliding window
    with model.get_decoder().register_forward_pre_hook(note, with_kwargs=True):
        output = model(
            **placed(sequence.inputs, model),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=bool(sequence.layers),
        )
    if sequence.layers:
        sequence.keep_states(output.hidden_states, 0)
    layers = [(layer.keys, layer.values) for layer in cache.layers]
    return Prefilled(layers, output.logits[0, -1], next_position)


@torch.inference_mode()
def can_take_turns(model: Any) -> bool:
    """False for a model that keeps a request's state on its layers, as RecurrentGemma does."""

    def last_logits(prompts: list[list[int]]) -> Tensor:
        runner = StockRunner(model)
        sequences = [trial_sequence(model, prompt) for prompt in prompts]
        for sequence in 2 * sequences:
            (logits,) = runner.forward([sequence])
            sequence.tokens.append(5)
        for sequence in sequences:
            runner.release(sequence)
        assert logits is not None
        return logits

    alone, second = last_logits([[3, 4]]), last_logits([[6, 7], [3, 4]])
    return agrees(second, alone, lambda: last_logits([[3, 4]]))
