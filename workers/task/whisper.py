"""Keeps Whisper from writing words for a window that holds no speech.

Whisper says how likely it is that a window has none, and `generate` ignores that by default. Its
own `no_speech_threshold` also asks for an unsure transcript, which the "you" of silence is not.
"""

from contextvars import ContextVar
from itertools import compress
from typing import Any

import torch
from torch import Tensor

NO_SPEECH = 0.6  # The threshold of OpenAI's own decoder.
# The decoder's hidden states at the start token of the current window. Each parked call has a
# context of its own, so requests do not see each other's.
_starts: ContextVar[list[Tensor] | None] = ContextVar("starts", default=None)


def skip_silence(model: Any) -> None:
    """Make `generate` blank each window that Whisper judges to hold no speech.

    A request that sets `no_speech_threshold` gets transformers' rule instead."""
    stock, config = model.generate_with_fallback, model.generation_config
    if getattr(config, "no_timestamps_token_id", None) is None:
        return
    no_speech = config.no_timestamps_token_id - 1  # transformers finds this token in the same way.
    end = model.config.eos_token_id

    def note_start(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if (starts := _starts.get()) == []:
            at = (kwargs["input_ids"] == config.decoder_start_token_id).int().argmax(1)
            starts.append(output[0][torch.arange(len(at)), at])

    def decode_window(**arguments: Any) -> Any:
        """Decode a window as stock does, then blank the rows that hold no speech."""
        starts: list[Tensor] = []
        token = _starts.set(starts)
        try:
            sequences, *rest = stock(**arguments)
        finally:
            _starts.reset(token)
        if arguments["generation_config"].no_speech_threshold is None:
            states = starts[0][:: len(starts[0]) // len(sequences)]  # Each beam has a row.
            chances = model.get_output_embeddings()(states).float().softmax(-1)[:, no_speech]
            # The timestamps stay, since the pipeline counts later windows' times from them.
            for tokens in compress(sequences, (chances > NO_SPEECH).tolist()):
                tokens.clamp_(min=end)  # Words have lower ids, and `end` decodes to nothing.
        return sequences, *rest

    model.get_decoder().register_forward_hook(note_start, with_kwargs=True)
    model.generate_with_fallback = decode_window
