"""Reads a prompt with media for the packed runner, in one stock forward that can be parked.

Media may bring masks, positions and features for inner layers, which only the model's own attention
applies."""

from typing import Any

from transformers import DynamicCache

from ...model.merged.merger import MergedCall
from ..sequence import Prefilled, Sequence
from .runner import FEATURES, to_model


class StockPrefill(MergedCall):
    """The forward of one sequence's prompt. Its result is the prompt's KV."""

    def __init__(self, model: Any, sequence: Sequence) -> None:
        super().__init__()
        self.model, self.sequence = model, sequence
        self._next_position = sequence.prompt_length

    def run(self) -> Prefilled:
        model, sequence = self.model, self.sequence
        FEATURES.set(sequence.features)
        cache = DynamicCache()  # Without a config, it keeps tokens that have left a sliding window.
        with model.get_decoder().register_forward_pre_hook(self._note_positions, with_kwargs=True):
            output = model(
                **to_model(sequence.inputs, model),
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
                output_hidden_states=bool(sequence.hidden_layers),
            )
        sequence.keep_states(output)
        keys, values, _ = zip(*cache, strict=True)
        return Prefilled(keys, values, output.logits[0, -1], self._next_position)

    def _note_positions(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Count on from the last token's position, as `generate` does, even below a video's."""
        if self.current() is self and (positions := kwargs.get("position_ids")) is not None:
            self._next_position = int(positions[..., -1].max()) + 1


def attention_of(model: Any) -> dict[str, Any]:
    """Return the model's attention for `set_attn_implementation`. Its submodels may differ."""
    parts = {name: getattr(model.config, name) for name in model.config.sub_configs}
    configs = {"": model.config, **parts}
    chosen = {name: getattr(part, "_attn_implementation", None) for name, part in configs.items()}
    return {name: attention for name, attention in chosen.items() if attention}
