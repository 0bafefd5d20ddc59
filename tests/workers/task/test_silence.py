"""Silence is faint and steady, and gives no words whatever the model."""

import numpy as np
import pytest

from omnistage import Audio, TextDelta
from omnistage.workers.task.silence import is_silent, sound_span
from tests.support.generators import saved
from tests.support.task import inline

RATE = 16_000
TIME = np.arange(3 * RATE + 77) / RATE
HISS = np.random.default_rng(0).normal(0, 0.005, len(TIME))
SYLLABLES = np.sin(2 * np.pi * 220 * TIME) * np.sin(2 * np.pi * 2 * TIME) ** 8


@pytest.mark.parametrize(
    ("samples", "silent"),
    [
        (np.zeros(5), True),
        (np.full(RATE, 0.2), True),
        (HISS, True),
        (0.01 * np.sin(2 * np.pi * 53 * TIME), True),
        (HISS * 20, False),
        (SYLLABLES * 1e-4, False),
        (HISS + SYLLABLES * 0.01, False),
    ],
    ids=["zeros", "offset", "hiss", "hum", "loud", "faint syllables", "syllables in hiss"],
)
def test_silence_is_both_faint_and_steady(samples, silent):
    assert is_silent(samples, RATE) == silent


def test_a_sound_is_found_between_silences():
    samples = np.concatenate([HISS[: 2 * RATE], HISS[:RATE] * 20, HISS])
    assert sound_span(samples, RATE) == pytest.approx((2, 3))


def test_a_model_without_a_sense_of_silence_writes_nothing_for_it(tmp_path):
    limits = {"max_new_tokens": 4, "num_beams": 1}
    with inline(saved("moonshine", tmp_path)) as omni:
        with omni.stream({"audio": Audio(HISS, RATE)} | limits) as events:
            *events, result = events
        assert omni.generate({"audio": Audio(HISS * 20, RATE)} | limits)["t"].text
    assert result["t"].text == "" and not any(isinstance(each, TextDelta) for each in events)
