"""Whatever times a model gives, its cues are in order, apart, and of some length."""

import re

from hypothesis import given
from hypothesis import strategies as st

from omnistage.server.response.subtitles import segments_of, subtitles

TIMES = st.integers(0, 600).map(lambda ticks: ticks * 0.02)
SPANS = st.lists(st.tuples(TIMES, TIMES, st.sampled_from([" a", " b --> c", " ", "d\n\ne"])))
CUE = r"(\d+)\n00:00:(\d\d,\d{3}) --> 00:00:(\d\d,\d{3})\n(.+)\n\n"


@given(SPANS, st.sampled_from(["segments", "chunks", "words"]), st.floats(0.01, 12))
def test_cues_are_well_formed_and_lose_no_word(spans, kind, seconds):
    result = {"chunks": [{"timestamp": (a, b or None), "text": text} for a, b, text in spans]}
    if kind == "segments":
        result["segments"] = [{"start": a, "end": b, "text": text} for a, b, text in spans]
    srt = subtitles(segments_of(result, seconds, kind == "words"), "srt")
    assert re.fullmatch(f"({CUE})*", srt)
    cues = re.findall(CUE, srt)
    times = [float(time.replace(",", ".")) for cue in cues for time in cue[1:3]]
    assert times == sorted(times) and all(time <= seconds + 0.001 for time in times)
    assert all(cue[1] != cue[2] for cue in cues)
    assert [int(cue[0]) for cue in cues] == [*range(1, len(cues) + 1)]
    said = " ".join(text for _, _, text in spans).replace("-->", "->")
    assert " ".join(cue[3] for cue in cues).split() == said.split()


def test_words_are_joined_into_cues_between_pauses():
    times = {"A": (0, 0.4), "<B>": (0.5, 1), "C": (3661, 3662.5)}
    result = {"chunks": [{"timestamp": span, "text": word} for word, span in times.items()]}
    assert subtitles(segments_of(result, 4000, by_word=True), "vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.000\nA &lt;B&gt;\n\n"
        "2\n01:01:01.000 --> 01:01:02.500\nC\n\n"
    )
