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

Layers = list[tuple[Tensor, Tensor]]


@dataclass
class _Batch:
    """The state of a batch between steps. Sources are padded on the right, answers on the left."""

    read: dict[Sequence, int]  # How many tokens the decoder has read of each row, in row order.
    encoded: Tensor
    own: Layers  # The self-attention cache.
    cross: Layers
    cache: Any  # Holds both. A forward changes it even if it fails, so each is used only once.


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
            (name,), length = sequence.inputs, _source_length(sequence)
            return Need((sequence.adapters, name, max(length, 64).bit_length()), length)
        return Need((sequence.adapters, self.ragged or -batch.read[sequence]), 0)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        if sequences[0].ended:
            return [read_hidden_states(self._model, sequences[0])]
        batch = self._batch_of.get(sequences[0])
        if batch is None:
            batch = self._encode(sequences)
        elif batch.cache is None or not self._is_unchanged(batch, sequences):
            batch = self._rebatch(sequences)
        cache, batch.cache = batch.cache, None
        read, device = {s: count + 1 for s, count in batch.read.items()}, self._model.device
        tokens = [[s.tokens[count]] for s, count in batch.read.items()]
        logits = self._model(
            encoder_outputs=BaseModelOutput(last_hidden_state=batch.encoded),
            attention_mask=_mask([_source_length(s) for s in read], device),
            decoder_input_ids=torch.tensor(tokens, device=device),
            decoder_attention_mask=_mask(list(read.values()), device).flip(1),
            cache=cache,
            use_cache=True,
        ).logits[:, -1]
        rows = dict(zip(read, checked_logits(logits), strict=True))
        own, cross = (
            [(layer.keys, layer.values) for layer in part.layers]
            for part in (cache.self_attention_cache, cache.cross_attention_cache)
        )
        self._batch_of |= dict.fromkeys(read, _Batch(read, batch.encoded, own, cross, cache))
        return [rows[s] if read[s] == len(s.tokens) else None for s in sequences]

    def _is_unchanged(self, batch: _Batch, sequences: list[Sequence]) -> bool:
        own = all(self._batch_of[sequence] is batch for sequence in sequences)
        return own and len(sequences) == len(batch.read)

    def _encode(self, sequences: list[Sequence]) -> _Batch:
        (name,) = sequences[0].inputs
        sources = pad_sequence([s.inputs[name][0] for s in sequences], batch_first=True)
        mask = _mask([_source_length(s) for s in sequences], self._model.device)
        given = to_model({name: sources}, self._model)
        encoded = self._model.get_encoder()(**given, attention_mask=mask).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return _Batch(dict.fromkeys(sequences, 0), encoded, [], [], cache)

    def _rebatch(self, sequences: list[Sequence]) -> _Batch:
        """Cut each sequence's row out of its last batch, and pad the rows into a new one."""
        batches = {s: self._batch_of[s] for s in sequences}
        read = {s: batch.read[s] for s, batch in batches.items()}
        rows = [list(batch.read).index(s) for s, batch in batches.items()]
        answers = [slice(-count, None) for count in read.values()]
        sources = [slice(_source_length(s)) for s in sequences]

        def join(tensors: Any, spans: list[slice], side: str) -> Tensor:
            """The tensors have their tokens on the second dimension from the end."""
            parts = zip(tensors, rows, spans, strict=True)
            each = [tensor[row, ..., span, :].movedim(-2, 0) for tensor, row, span in parts]
            return pad_sequence(each, batch_first=True, padding_side=side).movedim(1, -2)

        def layers(caches: list[Layers], spans: list[slice], side: str) -> Any:
            pairs = (zip(*layer, strict=True) for layer in zip(*caches, strict=True))
            return DynamicCache((join(k, spans, side), join(v, spans, side)) for k, v in pairs)

        own = layers([batch.own for batch in batches.values()], answers, "left")
        cross = layers([batch.cross for batch in batches.values()], sources, "right")
        encoded = join([batch.encoded for batch in batches.values()], sources, "right")
        return _Batch(read, encoded, [], [], EncoderDecoderCache(own, cross))

    def release(self, sequence: Sequence) -> None:
        self._batch_of.pop(sequence, None)


def _source_length(sequence: Sequence) -> int:
    (source,) = sequence.inputs.values()
    return int(source.shape[1])


def _mask(lengths: list[int], device: torch.device) -> Tensor:
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
