"""Applies the logits processors of a model's generation config, as its own `generate` would."""

import copy
from typing import Any

import torch
from torch import Tensor

from ....stages.types.text import TextRequest
from ..sequence import EMBEDDED, Sequence


class Processors:
    """One request's processors. They include the repetition penalty, to keep `generate`'s order."""

    def __init__(
        self, model: Any, request: TextRequest, sequence: Sequence, repetition_penalty: float
    ) -> None:
        self._sequence, self._seen = sequence, sequence.prompt_length
        config, prompt = copy.copy(model.generation_config), self._ids(self._seen, model.device)
        config.do_sample, config.renormalize_logits = False, None
        config.repetition_penalty = repetition_penalty
        embedded = sequence.prompt_length - prompt.shape[1]
        config.max_length = sequence.size - embedded
        config.min_length = 0 if config.min_new_tokens else (config.min_length or 0) - embedded
        if request.ignore_eos:
            config.eos_token_id = config.exponential_decay_length_penalty = None
        if request.choices or request.constrained:  # Their answers end when they are complete.
            config.forced_eos_token_id = None
        model._prepare_special_tokens(config, device=model.device, batch_size=1)
        source = sequence.inputs.get("input_ids") if sequence.source_length else prompt
        source = source.to(model.device) if source is not None and source.numel() else None
        self._processors = model._get_logits_processor(
            config, prompt.shape[1], source, device=model.device
        )
        self._has_context = config.guidance_scale not in (None, 1)

    def apply(self, logits: Tensor) -> None:
        """Change the next token's logits in place."""
        length = len(self._sequence.tokens)
        # Guidance runs the model on a context of its own, which must get every token.
        for end in range(self._seen if self._has_context else length, length + 1):
            scores = self._processors(self._ids(end, logits.device), logits[None].clone())
        self._seen = length + 1
        logits.copy_(scores[0])

    def _ids(self, end: int, device: torch.device) -> Tensor:
        tokens = [token for token in self._sequence.tokens[:end] if token != EMBEDDED]
        return torch.tensor([tokens], dtype=torch.long, device=device)
