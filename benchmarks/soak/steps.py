"""A voice and a transcriber without models, whose outputs a client can predict."""

import numpy as np

from omnistage import Audio

RATE = 24_000  # The routes' own rate, so nothing is resampled.
SAMPLES = 240  # For each character.


def speak(text: str) -> Audio:
    """Return a level for each character, which is its code."""
    return Audio(np.repeat(np.frombuffer(text.encode(), np.uint8) / 256, SAMPLES), RATE)


def hear(audio: Audio) -> str:
    """Return the text from which `speak` made this sound."""
    levels = audio.samples[audio.sample_rate // 200 :: audio.sample_rate // 100]
    return bytes((levels * 256).round().astype(np.uint8)).decode()
