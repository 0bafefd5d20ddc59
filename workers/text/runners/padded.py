"""Batches an encoder-decoder model: requests share a stock forward as the rows of a padded batch.

The batch's cache is reused from step to step, and padded again when a request joins or leaves."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ...runtime.engine import ALONE
from ...runtime.scheduler import Need
from ..sequence import Sequence
from .runner import Runner, checked_logits, to_model
from .stock import read_hidden_states


@dataclass(eq=False)
class _Batch:
    """The state of a batch between steps. Sources are padded on the right, answers on the left."""

    read: dict[Sequence, int]  # How many tokens the decoder has read of each row, in row order.
    encoded: Tensor
    layers: list[tuple[Tensor, ...]]  # Self-attention's keys and values, then cross-attention's.
    cache: Any  # Holds `layers`. A forward changes it even if it fails, so it is used only once.


class PaddedRunner(Runner):
    """Runs padded batches. With `ragged`, answers of different lengths may share one."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._batch_of: dict[Sequence, _Batch] = {}
        # Left padding moves a token's position, which is harmless only with relative positions.
        self.ragged = hasattr(model.config, "relative_attention_num_buckets")

    def need(self, sequence: Sequence) -> Need:
        if sequence.ended:
            return ALONE
        if (batch := self._batch_of.get(sequence)) is None:
            # Only sources of one kind and of similar length share the encoder's forward.
            (name,), length = sequence.inputs, sequence.source_length
            return Need((sequence.adapters, name, max(length, 64).bit_length()), length)
        return Need((sequence.adapters, self.ragged or -batch.read[sequence]), 0)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        if sequences[0].ended:
            return [read_hidden_states(self._model, sequences[0])]
        batches = [self._batch_of.get(sequence) for sequence in sequences]
        if (batch := batches[0]) is None:
            batch = self._encode(sequences)
        elif batch.cache is None or batches != [batch] * len(batch.read):
            batch = self._rebatch(sequences)
        cache, batch.cache = batch.cache, None
        read, device = {s: count + 1 for s, count in batch.read.items()}, self._model.device
        tokens = [[s.tokens[count]] for s, count in batch.read.items()]
        logits = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=batch.encoded),
            attention_mask=_mask([s.source_length for s in read], device),
            decoder_input_ids=torch.tensor(tokens, device=device),
            decoder_attention_mask=_mask(list(read.values()), device).flip(1),
            cache=cache,
            use_cache=True,
        ).logits[:, -1]
        rows = dict(zip(read, checked_logits(logits), strict=True))
        layers = [(*layer[:2], *layer[3:5]) for layer in cache]  # The others are sliding windows.
        self._batch_of |= dict.fromkeys(read, _Batch(read, batch.encoded, layers, cache))
        return [rows[s] if read[s] == len(s.tokens) else None for s in sequences]

    def _encode(self, sequences: list[Sequence]) -> _Batch:
        """Run the encoder on new sequences, and return their batch with an empty cache."""
        (name,) = sequences[0].inputs
        sources = pad_sequence([s.inputs[name][0] for s in sequences], batch_first=True)
        mask = _mask([s.source_length for s in sequences], self._model.device)
        given = to_model({name: sources}, self._model)
        encoded = self._model.get_encoder()(**given, attention_mask=mask).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return _Batch(dict.fromkeys(sequences, 0), encoded, [], cache)

    def _rebatch(self, sequences: list[Sequence]) -> _Batch:
        """Cut each sequence's row out of its last batch, and pad the rows into a new one."""
        batches = {s: self._batch_of[s] for s in sequences}
        read = {s: batch.read[s] for s, batch in batches.items()}
        rows = [list(batch.read).index(s) for s, batch in batches.items()]
        answers = [slice(-count, None) for count in read.values()], "left"
        sources = [slice(s.source_length) for s in sequences], "right"

        def join(tensors: Any, padding: tuple[list[slice], str]) -> Tensor:
            """The tensors have their tokens on the second dimension from the end."""
            spans, side = padding
            parts = zip(tensors, rows, spans, strict=True)
            each = [tensor[row, ..., span, :].movedim(-2, 0) for tensor, row, span in parts]
            return pad_sequence(each, batch_first=True, padding_side=side).movedim(1, -2)

        cache = EncoderDecoderCache(
            tuple(map(join, zip(*layer, strict=True), (answers, answers, sources, sources)))
            for layer in zip(*(batch.layers for batch in batches.values()), strict=True)
        )
        return _Batch(read, join([batch.encoded for batch in batches.values()], sources), [], cache)

    def release(self, sequence: Sequence) -> None:
        self._batch_of.pop(sequence, None)


def _mask(lengths: list[int], device: torch.device) -> Tensor:
    """Return the attention mask of rows that are padded on the right."""
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
