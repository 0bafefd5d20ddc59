"""The fallback for any architecture: each request is a call of the model's own `generate`.

The call has its own cache, and is parked between tokens. The other runners also borrow the stock
forwards at the end of this file."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...model.engine import global_generators
from ...model.parking import ParkedCall, park
from ...runtime.engine import ALONE
from ...runtime.finite import NonFiniteOutput
from ...runtime.scheduler import Need
from ..sequence import BeamSearch, Prefilled, Sequence
from .runner import Runner, checked_logits, to_model

# These are off in `generate`, because our sampler and answer apply them.
_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "stop_strings": None}


@dataclass
class StockRunner(Runner):
    """Interleaves `generate` calls. Every step serves a single request."""

    model: Any
    _calls: dict[Sequence, ParkedCall] = field(default_factory=dict)

    def need(self, sequence: Sequence) -> Need:
        return ALONE

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        (sequence,) = sequences
        if sequence.ended:
            return [read_hidden_states(self.model, sequence)]
        if sequence not in self._calls:
            self._calls[sequence] = self._start(sequence)
        logits = self._calls[sequence].resume()
        return [logits if sequence.search else checked_logits(logits)]

    @torch.inference_mode()
    def release(self, sequence: Sequence) -> None:
        if call := self._calls.pop(sequence, None):
            call.cancel()

    def _start(self, sequence: Sequence) -> ParkedCall:
        if (search := sequence.search) is None:
            return ParkedCall(partial(self._follow_sampler, sequence))
        generators = global_generators(self.model.device)  # `generate` samples from these.
        return ParkedCall(partial(self._search, sequence, search), generators, search.seed)

    def _follow_sampler(self, sequence: Sequence) -> None:
        """Park with each step's scores, then force `generate` to take our sampler's token."""
        positions = count(self._first_position(sequence))

        def force_token(seen: Tensor, scores: Tensor) -> Tensor:
            position = next(positions)
            if position == len(sequence.tokens):
                park(scores[0])
            forced = torch.full_like(scores, -math.inf)
            forced[0, sequence.tokens[position]] = 0
            return forced

        self._generate(sequence, force_token, _PLAIN)
        raise RuntimeError("the model's generation config ended `generate` early")

    def _search(self, sequence: Sequence, search: BeamSearch) -> Tensor:
        """Run a beam search, parking at each step. The answer goes to `search.found`."""
        starts: list[int] = []

        def pause(seen: Tensor, scores: Tensor) -> Tensor:
            if scores.isnan().any():
                raise NonFiniteOutput("the logits")
            starts.append(seen.shape[1])
            park()
            return scores

        search.found = self._generate(sequence, pause, search.arguments)[0, starts[0] :].tolist()
        return torch.empty(0)

    def _first_position(self, sequence: Sequence) -> int:
        """Return the index in `tokens` from which `generate` writes."""
        if self.model.config.is_encoder_decoder:
            return 1
        return len(sequence.tokens) if sequence.plain else sequence.prompt_length

    def _generate(self, sequence: Sequence, processor: Any, arguments: dict[str, Any]) -> Any:
        """Call `generate` with `processor` as its last logits processor."""
        given = sequence.stock_inputs()
        prompt = given["input_ids" if "input_ids" in given else "inputs_embeds"]
        given = {"attention_mask": torch.ones(prompt.shape[:2], dtype=torch.long), **given}
        return self.model.generate(
            **to_model(given, self.model),
            logits_processor=[processor],
            max_new_tokens=sequence.size - self._first_position(sequence),
            **arguments,
            **({"eos_token_id": torch.iinfo(torch.int32).max} if sequence.ignore_eos else {}),
        )


def read_hidden_states(model: Any, sequence: Sequence) -> Tensor:
    """Compute an ended sequence's hidden states, and return empty logits.

    For an encoder-decoder model, the hidden states are the encoder's."""
    given: dict[str, Any] = {"input_ids": torch.tensor([sequence.tokens])}
    reader = model.base_model  # The head's logits for every token would take far more memory.
    if model.config.is_encoder_decoder:
        reader, given = model.get_encoder(), sequence.inputs
    elif sequence.embeds is not None:
        generated = given["input_ids"][0, sequence.prompt_length :].to(model.device)
        rows = model.get_input_embeddings()(generated)
        given = {"inputs_embeds": torch.cat([sequence.embeds.to(rows), rows])[None]}
    sequence.keep_states(reader(**to_model(given, model), output_hidden_states=True))
    return torch.empty(0)


def prefill(model: Any, sequence: Sequence) -> Prefilled:
    """Read a prompt with images in one stock forward."""
    next_position = sequence.prompt_length

    def note_positions(decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal next_position
        if (positions := kwargs.get("position_ids")) is not None:
            next_position = int(positions.max()) + 1

    cache = DynamicCache()  # Without a config, it keeps tokens that have left a sliding window.
    with model.get_decoder().register_forward_pre_hook(note_positions, with_kwargs=True):
        output = model(
            **to_model(sequence.inputs, model),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=bool(sequence.hidden_layers),
        )
    sequence.keep_states(output)
    keys, values, _ = zip(*cache, strict=True)
    return Prefilled(keys, values, output.logits[0, -1], next_position)
