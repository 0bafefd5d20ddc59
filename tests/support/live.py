"""Speech for the tests of live audio, and ways to wait for what follows from it."""

import anyio
import numpy as np

from omnistage import AnswerDone, Audio
from tests.support.audio import spoken_sentences


def speech(which, then=0.0, rate=24_000):
    """Return a `short` or a `long` sentence, and `then` seconds of silence."""
    clip = spoken_sentences()[which == "long"]
    return Audio(np.concatenate([clip.mono(rate), silence(then, rate).samples]), rate)


def silence(seconds, rate=24_000):
    return Audio(np.zeros(round(seconds * rate)), rate)


def cough(rate=24_000):
    """Two bursts of noise that each start at once and fade, with the resonances of a throat.

    At the start of a stream, silero takes them for speech."""
    noise, time = np.random.default_rng(1).normal(size=rate // 3), np.arange(rate // 3) / rate
    hertz = np.fft.rfftfreq(len(noise), 1 / rate)
    shape = sum(1 / (1 + ((hertz - peak) / 200) ** 2) for peak in (400, 1500, 2600))
    burst = np.fft.irfft(np.fft.rfft(noise) * shape) * np.exp(-time * 14)
    return Audio(np.concatenate([np.tile(0.8 * burst / burst.max(), 2), np.zeros(rate)]), rate)


async def until(live, kind=AnswerDone):
    """Return the events up to the first of this kind."""
    events = []
    with anyio.fail_after(60):
        while not (events and isinstance(events[-1], kind)):
            events.append(await anext(live))
    return events


async def rest(live):
    """End the audio, and return the remaining events."""
    live.finish()
    with anyio.fail_after(60):
        return [event async for event in live]


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]
