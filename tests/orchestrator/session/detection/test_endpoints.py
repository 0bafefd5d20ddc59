"""Turns start, pause and stop as the frames' probabilities say."""

import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnistage import InvalidRequest, TurnDetection
from omnistage.orchestrator.session.detection.endpoints import FRAME, PAUSE_FRAMES, Endpoints

LEVELS = {"#": 0.9, "~": 0.4, ".": 0.1}  # Speech, doubt and silence.


def changes(frames, **options):
    """Return each change, with the number of the frame that made it and the clip's end."""
    endpoints, settings, found = Endpoints(), TurnDetection(**options), []
    for number, frame in enumerate(frames, 1):
        if change := endpoints.add(LEVELS[frame], number * FRAME, settings):
            found.append((change, number, endpoints.end // FRAME))
    return found


def test_a_turn_stops_at_the_first_frame_that_completes_the_silence():
    paused = 7 + PAUSE_FRAMES
    assert changes("..#####" + "." * 30)[1:] == [("pause", paused, paused), ("stop", 23, paused)]
    assert changes("..#####" + "." * 30, silence=0.8)[-1][:2] == ("stop", 32)


def test_clicks_and_doubtful_frames_start_no_turn():
    assert changes("###..#.##.~~~~~~~~#~#.") == []


@given(st.lists(st.sampled_from(["#", "####", "~", ".", "." * 9]), max_size=30).map("".join))
def test_changes_come_in_order_and_a_pause_has_the_clip_of_the_stop_that_follows_it(frames):
    found = changes(frames + "." * 16)
    names = "".join(f"{name} " for name, _, _ in found)
    assert re.fullmatch("(start (pause resume )*(pause )?stop )*", names)
    for (before, _, end), (name, number, last_end) in pairwise(found):
        if name == "stop":
            assert "#" not in frames[number - 16 : number]
            assert before != "pause" or end == last_end or "~" in frames[number - 1 : number]


def test_a_bad_setting_is_named():
    with pytest.raises(InvalidRequest, match="silence: expected a number from 0 to 60, got 500"):
        TurnDetection(silence=500)
