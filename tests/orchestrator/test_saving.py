"""What `omnistage run` saves of a stage's output."""

from typing import Any

import numpy as np
import pytest
import torch
from msgspec import Struct

from omnistage import (
    Audio,
    DiffusionOutput,
    FunctionOutput,
    OpenAIOutput,
    TaskOutput,
    TextOutput,
    Usage,
)
from omnistage.cli.run.command import _rounded
from omnistage.cli.run.display import Display
from omnistage.cli.run.manifest import Record
from omnistage.orchestrator.saving import SAVED_FILE, Saver, file_stem, summary_of
from tests.support.media import FORMS, clip, listen, tones, watch


@pytest.fixture
def saver(tmp_path):
    return Saver(tmp_path, file_stem("waves", "id"))


def shown(entry, capsys):
    blank = dict.fromkeys(Record.__struct_fields__, "")
    Display(["p"], 1, False).finished(
        Record(**blank | {"stages": {"p": entry}, "error": None}), "waves"
    )
    return capsys.readouterr().out


def test_video_and_audio_become_files_that_play(saver, tmp_path, capsys):
    sound = tones(48_000, 440)
    output = DiffusionOutput([], [1], audio=[sound], video=[clip()], fps=5, sample_rate=48_000)
    entry = saver.store(output, "p")
    (video,), (audio,) = entry["video"], entry["audio"]
    assert (video[-4:], audio[-4:]) == (".mp4", ".wav")
    assert np.abs(watch((tmp_path / video).read_bytes()) - clip()).mean() < 0.02
    for name in (video, audio):
        assert np.abs(listen((tmp_path / name).read_bytes())[0][:, :48_000] - sound).mean() < 0.02
        assert SAVED_FILE.fullmatch(name) and name in shown(entry, capsys)
    assert sorted(saver.files) == sorted(path.name for path in tmp_path.iterdir())


def test_clips_without_a_rate_are_saved_as_they_are(saver, tmp_path, capsys):
    output = DiffusionOutput([], [1], audio=[torch.ones(2, 3)], video=[FORMS["pil"](clip())])
    entry = saver.store(output, "p")
    assert np.load(tmp_path / entry["audio"][0]).tolist() == [[1] * 3] * 2
    assert [name[-4:] for name in entry["video"][0]] == [".png"] * 5
    assert "5 frames" in shown(entry, capsys) and not saver.warnings


def test_a_clip_that_cannot_be_encoded_is_kept_and_loses_no_other(saver, tmp_path):
    audio, video = [np.zeros(800), np.full(800, np.nan)], [clip() * np.nan, clip()]
    entry = saver.store(DiffusionOutput([], [1, 2], audio, video, 8, 8000), "p")
    assert [name[-3:] for name in entry["audio"] + entry["video"]] == ["wav", "npy", "npy", "mp4"]
    assert np.isnan(np.load(tmp_path / entry["video"][0])).all()
    assert ["NaN" in warning for warning in saver.warnings] == [True, True]


def test_clips_of_one_rate_are_saved_as_one_wav_and_others_each_as_their_own(saver, tmp_path):
    low, high = (Audio(tones(8000, pitch)[0], 8000) for pitch in (440, 880))
    other = Audio(tones(16_000, 440, 880), 16_000)
    value = {
        "one": other,
        "spoken": [low, high],
        "rates": [low, other],
        "told": [low, "a"],
        "no": [],
    }
    entry = saver.store(value, "p")
    heard, rate = listen((tmp_path / entry["spoken"]).read_bytes())
    np.testing.assert_allclose(heard[0], [*low.samples, *high.samples], atol=1e-4)
    names = [entry["one"], *entry["rates"], entry["told"][0]]
    shapes = [listen((tmp_path / name).read_bytes())[0].shape for name in names]
    assert rate == 8000 and shapes == [(2, 16_000), (1, 8000), (2, 16_000), (1, 8000)]
    assert saver.joined == {entry["spoken"]: [8000, 8000]}
    assert entry["no"] == [] and len(saver.files) == 5


def test_audio_with_nan_is_kept_as_an_array_with_a_warning(saver, tmp_path):
    name = saver.store(Audio([0.5, np.nan], 8000), "p")
    assert np.load(tmp_path / name)[0] == 0.5 and "NaN" in saver.warnings[0]


def test_audio_beyond_full_scale_is_kept_beside_its_clipped_wav(saver, tmp_path):
    name = saver.store(Audio([0.5, -1.5], 8000), "p")
    assert saver.files[0] == name and name.endswith(".wav") and "clipped" in saver.warnings[0]
    assert np.load(tmp_path / saver.files[1]).tolist() == [0.5, -1.5]


def test_values_that_json_lacks_are_kept(saver):
    value = {"scores": [np.nan, np.inf, -np.inf, 0.5], "by_key": {1: "number", "1": "text"}}
    assert saver.store(value | {"plain": {2: None}}, "p") == {
        "scores": [{"$float": "nan"}, {"$float": "inf"}, {"$float": "-inf"}, 0.5],
        "by_key": [[1, "number"], ["1", "text"]],
        "plain": {"2": None},
    }
    assert ["equal as text" in warning for warning in saver.warnings] == [True]


def test_a_task_lists_only_the_outputs_that_it_has(saver):
    entry = saver.store(TaskOutput({"text": " "}, text=""), "p")
    assert entry == {"value": {"text": " "}, "text": ""}


def test_a_stage_that_is_no_output_keeps_only_its_text():
    usage = Usage(1, 0, 1, 0)
    text = TextOutput("a", [], "stop", usage, seed=7, json=[], logprobs=torch.ones(1))
    common = {"text": "a", "finish_reason": "stop", "seed": 7, "reasoning": ""}
    common |= {"reasoning_tokens": 0, "tool_calls": []}
    more = {"token_ids": [], "usage": usage, "weight_version": 0, "json": []}
    assert summary_of(text) == common | more
    assert summary_of(OpenAIOutput("a", "stop", None, 7)) == common | {"usage": None}
    assert summary_of(TaskOutput({"text": "a"}, text="a", label="b")) == {"text": "a"}
    assert summary_of(FunctionOutput("a")) == {"value": "a"}
    assert summary_of(FunctionOutput(1)) == summary_of(DiffusionOutput([], [1])) == {}


def test_further_outputs_are_listed_only_when_set(saver, tmp_path):
    class Path(Struct):
        steps: Any

    class Wider(DiffusionOutput, frozen=True):
        paths: Any = None
        unset: Any = None
        more: dict = {}

    entry = saver.store(Wider([], [1], paths=[Path(torch.ones(2).bfloat16())]), "p")
    always = ["images", "seeds", "audio", "video", "fps", "sample_rate", "weight_version"]
    assert list(entry) == [*always, "paths"]
    assert np.load(tmp_path / entry["paths"][0]["steps"]).tolist() == [1, 1]


def test_statistics_are_rounded_at_every_level_and_unset_ones_left_out():
    stats = {"run_s": 0.123456, "seconds": {"decoder": 1.000049}, "counts": None, "batch": 2}
    assert _rounded(stats) == {"run_s": 0.1235, "seconds": {"decoder": 1.0}, "batch": 2}
