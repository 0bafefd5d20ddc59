"""Follows Whisper's windows: skips those without speech, and says which tokens of each are final.

Whisper says how likely it is that a window has no speech, and `generate` ignores that by default.
Its own `no_speech_threshold` also asks for an unsure transcript, which the "you" of silence is not.
"""

from contextvars import ContextVar
from functools import wraps
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..model.merged.steps import SteppedCall
from .streams.transcript import Transcript

NO_SPEECH = 0.6  # The threshold of OpenAI's own decoder.
# Each parked call has a context of its own, so requests do not see each other's values.
# Whether each row of the current window is silent. The list is empty until its first forward.
_silent: ContextVar[list[bool] | None] = ContextVar("silent", default=None)
_encoded: ContextVar[tuple[Tensor, Any] | None] = ContextVar("encoded", default=None)


def follow_windows(model: Any) -> None:
    """Make `generate` blank each window without speech, and keep a `Transcript` informed.

    A request that sets `no_speech_threshold` gets transformers' rule for silence instead."""
    config, end = model.generation_config, model.config.eos_token_id
    if getattr(config, "no_timestamps_token_id", None) is None:
        return
    no_speech = config.no_timestamps_token_id - 1  # transformers finds this token in the same way.
    first_timestamp = config.no_timestamps_token_id + 1
    decode, segment = model.generate_with_fallback, model._retrieve_segment

    def judge_silence(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if (silent := _silent.get()) == []:
            at = (kwargs["input_ids"] == config.decoder_start_token_id).int().argmax(1)
            logits = model.get_output_embeddings()(output[0][torch.arange(len(at)), at])
            silent += (logits.float().softmax(-1)[:, no_speech] > NO_SPEECH).tolist()

    def decode_window(**arguments: Any) -> Any:
        """Decode a window as stock does, then blank the rows that hold no speech."""
        by_stock = arguments["generation_config"].no_speech_threshold is not None
        may_repeat = by_stock or len(arguments["temperatures"]) > 1
        silent: list[bool] = []

        def kept(tokens: list[int]) -> list[int]:
            """Text that follows a segment's end is decoded again with the next window."""
            marks = [token >= first_timestamp for token in tokens]
            ends = [at for at in range(1, len(tokens)) if marks[at - 1] and marks[at]]
            return [] if may_repeat or any(silent) else tokens[: max(ends, default=None)]

        if transcript := Transcript.current():
            transcript.kept = kept
        token = _silent.set(None if by_stock else silent)
        try:
            sequences, *rest = decode(**arguments)
        finally:
            _silent.reset(token)
        # Each beam has a row. The timestamps stay, since later windows' times count from them.
        for tokens in compress(sequences, silent[:: len(silent) // len(sequences) or 1]):
            tokens.clamp_(min=end)  # Words have lower ids, and `end` decodes to nothing.
        return sequences, *rest

    def split_window(**arguments: Any) -> Any:
        segments, offset = segment(**arguments)
        if (transcript := Transcript.current()) and not arguments["prev_idx"]:
            tokens = [token for each in segments for token in each["tokens"].tolist()]
            transcript.settle(transcript.text(tokens))
        return segments, offset

    model.get_decoder().register_forward_hook(judge_silence, with_kwargs=True)
    model.generate_with_fallback, model._retrieve_segment = decode_window, split_window
    _encode_once(model.get_encoder())


def _encode_once(encoder: Any) -> None:
    """Stock encodes a window again after it has detected the language, and for each temperature."""
    stock = encoder.forward

    @wraps(stock)
    def forward(input_features: Tensor, **kwargs: Any) -> Any:
        asks_for_more = any(value for name, value in kwargs.items() if name.startswith("output_"))
        if asks_for_more or SteppedCall.current() is None:
            return stock(input_features, **kwargs)
        if (last := _encoded.get()) is None or not torch.equal(last[0], input_features):
            _encoded.set(last := (input_features, stock(input_features, **kwargs)))
        return type(last[1])(**last[1])  # A beam search writes into it.

    encoder.forward = forward
