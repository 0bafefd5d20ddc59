"""Follows Whisper's windows: skips those without speech, and says which tokens of each are final.

Whisper says how likely it is that a window has no speech, and `generate` ignores that by default.
Its own `no_speech_threshold` also asks for an unsure transcript, which the "you" of silence is not.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..model.merged.steps import SteppedCall
from ..model.wrapping import Function, wrap_method
from .long_clips import WINDOW_S
from .segments import FRAMES_A_SECOND, Segments, Window
from .silence import is_silent, is_steady, sound_span
from .streams.transcript import Transcript

NO_SPEECH = 0.6  # The threshold of OpenAI's own decoder.
_LEAD_S = 2  # A window without words is heard again from its first sound, if that is this late.
_START_TOKENS = 4  # The start, the language, the task, and the ban on timestamps.


@dataclass
class _Clip:
    """One call's clip. A clip that the pipeline cuts into chunks has no known `seek`."""

    segments: Segments
    is_chunked: bool
    window: Window = field(default_factory=lambda: Window(0))
    awaits_forward: bool = False  # The window's first forward will give its `no_speech_prob`.

    def sound_in_window(self, seek: int) -> tuple[NDArray[Any], int]:
        clip, start = self.segments, seek / FRAMES_A_SECOND
        return clip.samples if self.is_chunked else clip.between(start, start + WINDOW_S), clip.rate


# Each parked call has a context of its own, so requests do not see each other's values.
_clip: ContextVar[_Clip] = ContextVar("clip")
_encoded: ContextVar[tuple[Tensor, Any] | None] = ContextVar("encoded", default=None)


def transcribe(pipeline: Any, samples: NDArray[Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Call the stock pipeline, and apply `prompt` and `return_segments`, which it does not take."""
    wanted, warnings = bool(arguments.pop("return_segments", False)), []
    if (prompt := arguments.pop("prompt", "")).strip():
        warnings = _put_prompt(pipeline, prompt, arguments)
    is_multilingual = getattr(pipeline.model.generation_config, "is_multilingual", True)
    if not is_multilingual and arguments.get("language") in ("en", "english"):
        del arguments["language"]  # Stock refuses even the one language that the model knows.
    if wanted and not arguments.get("return_timestamps"):
        arguments["return_timestamps"] = True
    rate = pipeline.feature_extractor.sampling_rate
    segments = Segments(samples, rate, pipeline.tokenizer, wanted)
    _clip.set(clip := _Clip(segments, bool(arguments.get("chunk_length_s"))))
    result: dict[str, Any] = pipeline(samples, **arguments)
    if "chunks" in result:  # A silent window leaves an empty chunk.
        result["chunks"] = [chunk for chunk in result["chunks"] if chunk["text"]]
    if wanted:
        result["language"] = segments.language
    if wanted and not clip.is_chunked:
        result["segments"] = segments.result()
    return result | {"warnings": warnings}


def _put_prompt(pipeline: Any, prompt: str, arguments: dict[str, Any]) -> list[str]:
    """Encode the prompt, which may fill half of the decoder's positions. Return any warning."""
    given = arguments.get("generate_kwargs", {}) | arguments
    if "prompt_ids" in given:
        raise ValueError("prompt: cannot go with `prompt_ids`")
    positions = pipeline.model.config.max_target_positions
    most = positions // 2 - 1
    # No token has 64 characters on average, and encoding a huge text would hold up other requests.
    start, *tokens = pipeline.tokenizer.get_prompt_ids(prompt[-64 * most :]).tolist()
    ids = arguments["prompt_ids"] = torch.tensor([start, *tokens[-most:]], device=pipeline.device)
    usual = pipeline._prepare_generate_kwargs({}).get("max_new_tokens")
    if usual and "max_new_tokens" not in given:
        arguments["max_new_tokens"] = min(usual, positions - len(ids) - _START_TOKENS)
    return [f"the model read only the last {most} tokens of `prompt`"] * (len(tokens) > most)


def follow_windows(model: Any) -> None:
    """Make `generate` blank each window without speech, and keep a `Transcript` informed.

    A request that sets `no_speech_threshold` gets transformers' rule for silence instead."""
    if getattr(model.generation_config, "no_timestamps_token_id", None) is not None:
        _Windows(model)
        wrap_method(model.get_encoder(), "forward", _encode_once)


class _Windows:
    """Replaces the methods that Whisper's `generate` calls for each window, and calls stock's."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.generation_config
        self._first_timestamp = self._config.no_timestamps_token_id + 1
        languages = getattr(self._config, "lang_to_id", None) or {}
        self._languages = {token: name.strip("<|>") for name, token in languages.items()}
        self._replace("detect_language", self._detect)
        self._replace("generate_with_fallback", self._decode)
        self._replace("_need_fallback", self._judge)
        self._replace("_retrieve_segment", self._split)
        model.get_decoder().register_forward_hook(self._on_forward, with_kwargs=True)

    def _replace(self, name: str, through: Function) -> None:
        """Route a method through one of ours, unless the call is not a request's."""

        def method(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            clip = _clip.get(None)
            return through(stock, clip, *args, **kwargs) if clip else stock(*args, **kwargs)

        wrap_method(self._model, name, method)

    def _detect(self, stock: Any, clip: _Clip, input_features: Tensor, **arguments: Any) -> Any:
        """Detect the language where the sound begins. Stock reads the first window, even silent."""
        size = WINDOW_S * FRAMES_A_SECOND
        last, seek = input_features.shape[-1] - size, 0
        while seek < last and is_silent(*clip.sound_in_window(seek)):
            seek += size
        if seek and (span := sound_span(*clip.sound_in_window(seek))):
            input_features = input_features[..., min(seek + int(span[0] * FRAMES_A_SECOND), last) :]
        return stock(input_features=input_features, **arguments)

    def _decode(self, stock: Any, clip: _Clip, **arguments: Any) -> Any:
        """Decode a window as stock does, then blank it if it holds no speech."""
        config = arguments["generation_config"]
        window = clip.window = Window(int(arguments["seek"][0]))
        by_stock = config.no_speech_threshold is not None
        may_repeat = by_stock or len(arguments["temperatures"]) > 1
        # After a prompt, Whisper takes even loud noise for speech, and repeats the prompt.
        is_prompted = arguments["decoder_input_ids"].shape[1] > _START_TOKENS
        silent = (is_steady if is_prompted else is_silent)(*clip.sound_in_window(window.seek))

        def lacks_speech() -> bool:
            return not by_stock and (silent or window.no_speech_prob > NO_SPEECH)

        def kept(tokens: list[int]) -> list[int]:
            """Text that follows a segment's end is decoded again with the next window."""
            marks = [token >= self._first_timestamp for token in tokens]
            ends = [at for at in range(1, len(tokens)) if marks[at - 1] and marks[at]]
            return [] if may_repeat or lacks_speech() else tokens[: max(ends, default=None)]

        if transcript := Transcript.current():
            transcript.kept = kept
        if clip.segments.wanted:
            config.return_dict_in_generate = config.output_scores = True
            for token in arguments["decoder_input_ids"][0].tolist():
                clip.segments.language = self._languages.get(token, clip.segments.language)
        clip.awaits_forward = True
        sequences, outputs, *rest = stock(**arguments)
        for output in outputs if clip.segments.wanted else ():
            output.pop("scores")  # `generate` would keep them until the clip ends.
        if lacks_speech():
            may_seek = config.return_timestamps and not (silent or clip.is_chunked)
            span = sound_span(*clip.sound_in_window(window.seek)) if may_seek else None
            sequences = [self._blanked(tokens, span[0] if span else 0) for tokens in sequences]
        return sequences, outputs, *rest

    def _blanked(self, tokens: Tensor, lead_s: float) -> Tensor:
        """Remove a window's words. The timestamps stay, since later windows count from them.

        Whisper overlooks a few words after a long silence, so the next window starts at them."""
        end: int = self._model.config.eos_token_id  # Words have lower ids. It decodes to nothing.
        if lead_s < _LEAD_S or len(tokens) < 3:
            return tokens.clamp(min=end)
        resume = self._first_timestamp + int((lead_s - _LEAD_S / 4) * FRAMES_A_SECOND / 2)
        return tokens.new_tensor([self._first_timestamp, resume, resume])

    def _on_forward(self, _: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if (clip := _clip.get(None)) and clip.awaits_forward:
            clip.awaits_forward = False
            at = (kwargs["input_ids"][0] == self._config.decoder_start_token_id).int().argmax()
            logits = self._model.get_output_embeddings()(output[0][:1, at])
            no_speech = self._first_timestamp - 2  # transformers finds this token in the same way.
            clip.window.no_speech_prob = float(logits.float().softmax(-1)[0, no_speech])

    def _judge(self, stock: Any, clip: _Clip, *arguments: Any) -> Any:
        """Note the scores of an attempt at a window. The last attempt is the one that is kept."""
        if clip.segments.wanted:
            tokens, outputs, index, *_, temperature = arguments
            temperature = clip.window.temperature = float(temperature or 0)
            mean = self._model._retrieve_avg_logprobs(outputs[index]["scores"], tokens, temperature)
            clip.window.avg_logprob = float(mean)
        return stock(*arguments)

    def _split(self, stock: Any, clip: _Clip, **arguments: Any) -> Any:
        segments, offset = stock(**arguments)
        if arguments["prev_idx"]:
            return segments, offset
        if transcript := Transcript.current():
            tokens = [token for each in segments for token in each["tokens"].tolist()]
            transcript.settle(transcript.text(tokens))
        if clip.segments.wanted:
            clip.segments.add(clip.window, segments)
        return segments, offset


def _encode_once(stock: Function, /, input_features: Tensor, **kwargs: Any) -> Any:
    """Reuse a window's encoding, which stock repeats for the language and for each temperature."""
    asks_for_more = any(value for name, value in kwargs.items() if name.startswith("output_"))
    if asks_for_more or SteppedCall.current() is None:
        return stock(input_features, **kwargs)
    if (last := _encoded.get()) is None or not torch.equal(last[0], input_features):
        _encoded.set(last := (input_features, stock(input_features, **kwargs)))
    return type(last[1])(**last[1])  # A beam search writes into it.
