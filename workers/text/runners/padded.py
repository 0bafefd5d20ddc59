"""Encoder-decoder models: requests share a stock forward as rows of a padded batch. The batch's
cache is used as it is from step to step, and padded anew when a request joins or leaves."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ...runtime.engine import ALONE
from ...runtime.scheduler import Need
from ..sequence import STEP_TOKENS, Sequence, check_finite, placed
from .stock import read_all

Layers = list[tuple[Tensor, Tensor]]


@dataclass
class _Batch:
    """Sources are padded on the right, and answers on the left."""

    read: dict[Sequence, int]  # in the order of the rows: the tokens that the decoder has read
    encoded: Tensor
    own: Layers
    cross: Layers
    cache: Any = None  # of those layers. A forward changes it, even one that fails


class PaddedRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._batch_of: dict[Sequence, _Batch] = {}
        # Padding on the left moves a token's position, which only relative positions survive.
        self.ragged = hasattr(model.config, "relative_attention_num_buckets")

    def rows_per_step(self) -> int:
        return STEP_TOKENS

    def need(self, sequence: Sequence) -> Need:
        if sequence.ended:
            return ALONE
        if (batch := self._batch_of.get(sequence)) is None:
            ((name, source),) = sequence.inputs.items()
            length = source.shape[1]  # only sources of like length share the encoder's forward
            return Need((sequence.adapters, name, max(length, 64).bit_length()), length)
        return Need((sequence.adapters, self.ragged or -batch.read[sequence]), 0)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        if sequences[0].ended:
            return [read_all(self._model, sequences[0])]
        batch = self._batch_of.get(sequences[0])
        if batch is None:
            batch = self._encoded(sequences)
        elif batch.cache is None or not self._is_whole(batch, sequences):
            batch = self._joined(sequences)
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
        logits = logits.float().cpu()
        check_finite(logits)
        own, cross = (
            [(layer.keys, layer.values) for layer in part.layers]
            for part in (cache.self_attention_cache, cache.cross_attention_cache)
        )
        self._batch_of |= dict.fromkeys(read, _Batch(read, batch.encoded, own, cross, cache))
        rows = dict(zip(read, logits, strict=True))
        return [rows[s] if read[s] == len(s.tokens) else None for s in sequences]

    def _is_whole(self, batch: _Batch, sequences: list[Sequence]) -> bool:
        own = all(self._batch_of[sequence] is batch for sequence in sequences)
        return own and len(sequences) == len(batch.read)

    def _encoded(self, sequences: list[Sequence]) -> _Batch:
        (name,) = sequences[0].inputs
        sources = pad_sequence([s.inputs[name][0] for s in sequences], batch_first=True)
        mask = _mask([_source_length(s) for s in sequences], self._model.device)
        given = placed({name: sources}, self._model)
        encoded = self._model.get_encoder()(**given, attention_mask=mask).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return _Batch(dict.fromkeys(sequences, 0), encoded, [], [], cache)

    def _joined(self, sequences: list[Sequence]) -> _Batch:
        batches = {s: self._batch_of[s] for s in sequences}
        read = {s: batch.read[s] for s, batch in batches.items()}
        rows = [list(batch.read).index(s) for s, batch in batches.items()]
        answers = [slice(-count, None) for count in read.values()]
        sources = [slice(_source_length(s)) for s in sequences]

        def join(tensors: Any, spans: list[slice], side: str) -> Tensor:
            """Each has its tokens on the last dimension but one."""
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

    def held_bytes(self) -> None:
        return None

    def drop_cache(self) -> None:
        """Each batch has gone with its last request."""

    reserve_cache = drop_cache


def _source_length(sequence: Sequence) -> int:
    (source,) = sequence.inputs.values()
    return int(source.shape[1])


def _mask(lengths: list[int], device: torch.device) -> Tensor:
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(device)
