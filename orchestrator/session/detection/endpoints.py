"""Decides where turns start and end, from each frame's probability of speech. It does no I/O."""

from typing import Literal

from msgspec import Struct

from ....transport.errors import InvalidRequest

RATE, FRAME = 16_000, 512  # The model's sample rate, and the samples of one frame.
MIN_SPEECH_FRAMES = 4  # A shorter sound, such as a click, starts no turn.
PAUSE_FRAMES = 2  # After this much silence the turn may be over, and work on it can begin.
_HYSTERESIS = 0.7  # Speech ends below this share of the threshold, as in silero's own default.
Change = Literal["start", "pause", "resume", "stop"]


class TurnDetection(Struct, frozen=True, kw_only=True):
    """How turns are found in live audio, and what follows from them."""

    silence: float = 0.5  # The seconds without speech that end a turn.
    threshold: float = 0.5  # The probability of speech above which a frame counts as speech.
    padding: float = 0.3  # The seconds before the first speech that belong to the turn.
    answer: bool = True  # A turn's end starts an answer.
    interrupt: bool = True  # Speech cancels the answer that is under way.

    def __post_init__(self) -> None:
        for name, most in (("silence", 60), ("threshold", 1), ("padding", 10)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise InvalidRequest(f"{name}: expected a number from 0 to {most}, got {value!r}")


class Endpoints:
    """Follows one stream. Positions count samples from the stream's start.

    During a turn, `start` is where its speech began, and `end` where its clip would end."""

    def __init__(self) -> None:
        self.speaking = self.paused = False
        self.start = self.end = 0
        self._voiced = 0  # The frames of speech, until there are enough for a turn.
        self._silent_from: int | None = None

    def add(self, probability: float, position: int, settings: TurnDetection) -> Change | None:
        """Take the frame that ends at `position`, and return what it has changed."""
        is_speech = probability >= settings.threshold
        is_silent = probability < _HYSTERESIS * settings.threshold
        if not is_silent:
            self.end = position + PAUSE_FRAMES * FRAME
        if not self.speaking:
            if not self._voiced:
                self.start = position - FRAME
            self._voiced = 0 if is_silent else self._voiced + is_speech
            self.speaking = self._voiced >= MIN_SPEECH_FRAMES
            return "start" if self.speaking else None
        if is_speech:
            self._silent_from = None
        elif is_silent and self._silent_from is None:
            self._silent_from = position - FRAME
        if (
            self._silent_from is not None
            and position - self._silent_from >= settings.silence * RATE
        ):
            self.reset()
            return "stop"
        was_paused, self.paused = self.paused, position >= self.end
        return None if was_paused == self.paused else "pause" if self.paused else "resume"

    def reset(self) -> None:
        self.speaking = self.paused = False
        self._voiced, self._silent_from = 0, None
