"""Input files, from the disk to the image or audio that a stage gets."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from omnistage import Audio, InvalidRequest
from omnistage.cli.run import input_files
from omnistage.cli.run.rows import read_rows
from tests.support import distance, one
from tests.support.audio import FORMATS, encoded
from tests.support.media import listen, tones


def blocks(*colours):
    """24 x 16, in six squares."""
    return Image.fromarray(np.uint8(colours).reshape(2, 3, 3).repeat(8, 0).repeat(8, 1))


CLEAN = blocks((255, 255, 255), (200, 0, 0), (0, 90, 0), (0, 0, 160), (0, 0, 0), (250, 200, 30))
GREY = CLEAN.convert("L")


def sideways(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    CLEAN.rotate(90, expand=True).save(path, exif=exif, quality=100, subsampling=0)


def cut_out(path):
    image = CLEAN.convert("RGBA")
    image.paste((9, 99, 9, 0), (0, 0, 8, 8))
    image.save(path)


def keyed(path):
    image = CLEAN.copy()
    image.paste((9, 99, 9), (0, 0, 8, 8))
    image = image.quantize()
    image.save(path, transparency=image.getpixel((0, 0)))


def deep(path):
    Image.fromarray(np.asarray(GREY, np.uint16) * 257).save(path)


SAVED = {
    "sideways.jpg": (sideways, CLEAN),
    "sideways.tiff": (
        lambda path: CLEAN.rotate(90, expand=True).save(path, tiffinfo={274: 6}),
        CLEAN,
    ),
    "rgba.png": (cut_out, CLEAN),
    "palette.png": (keyed, CLEAN),
    "palette.gif": (CLEAN.quantize().save, CLEAN),
    "cmyk.jpg": (lambda path: CLEAN.convert("CMYK").save(path, quality=100), CLEAN),
    "grey.png": (GREY.save, GREY),
    "deep.png": (deep, GREY),
    "deep.pgm": (deep, GREY),
    "float.tiff": (Image.fromarray(np.asarray(GREY, np.float32) / 255).save, GREY),
}


def load(name, path):
    return input_files.load(input_files.from_flags([f"{name}={path}"]))[name]


def rows(folder, *lines, flags=()):
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return list(read_rows([], folder / "p.jsonl", flags))


@pytest.mark.parametrize("name", SAVED)
def test_pictures_as_people_save_them_load_like_a_clean_one(tmp_path, name):
    save, expected = SAVED[name]
    save(tmp_path / name)
    image = load("image", tmp_path / name)
    assert image.mode == "RGB"
    assert distance(image, expected.convert("RGB")) <= (2 if name.endswith("jpg") else 0)


@pytest.mark.parametrize(("format", "codec"), FORMATS)
def test_a_sound_file_is_known_by_its_content_and_loads_as_audio(tmp_path, format, codec):
    (tmp_path / "misnamed.wav").write_bytes(encoded(tones(48_000, 440), 48_000, format, codec))
    clip = load("audio", tmp_path / "misnamed.wav")
    assert isinstance(clip, Audio) and clip.sample_rate == 48_000
    assert np.abs(clip.samples[:48_000] - tones(48_000, 440)).mean() < 0.03


def test_a_sound_goes_through_a_run_to_a_wav_and_is_not_run_again(tmp_path, cli):
    (tmp_path / "question.flac").write_bytes(encoded(tones(8000, 440, 880), 8000, "flac", "flac"))
    (tmp_path / "p.jsonl").write_text('{"files": {"prompt": "question.flac"}}')
    (tmp_path / "c.yaml").write_text(json.dumps(one("echo", inline=True)))
    command = ["run", "c.yaml", "--prompts=p.jsonl", "--out=o"]
    cli(*command)
    record = json.loads((tmp_path / "o/manifest.jsonl").read_text())
    assert record["format"] == 1 and record["files"] == [record["stages"]["f"]["value"]]
    heard, rate = listen((tmp_path / "o" / record["files"][0]).read_bytes())
    assert rate == 8000 and np.abs(heard - tones(8000, 440, 880)).max() < 1e-3
    assert "1 finished earlier" in cli(*command, "--resume")


def test_a_mask_painted_on_a_transparent_layer_is_only_its_strokes(tmp_path):
    layer = Image.new("RGBA", (2, 1), (255, 255, 255, 0))
    layer.putpixel((1, 0), (255, 255, 255, 255))
    layer.save(tmp_path / "m.png")
    assert load("mask_image", tmp_path / "m.png").convert("L").tobytes() == b"\0\xff"


def test_paths_start_from_the_prompt_file_or_home_and_strings_stay_strings(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    CLEAN.save(tmp_path / "a.png")
    GREY.save(tmp_path / "home/b=.png")
    line = {"inputs": {"text": "a.png"}, "files": {"one": ["a.png"], "two": "~/b=.png"}}
    (row,) = rows(tmp_path, line, flags=["both=~/b=.png", f"both={tmp_path}/a.png"])
    a, b = str(tmp_path / "a.png"), str(tmp_path / "home/b=.png")
    paths = input_files.map_files(lambda _, file: file.path, row.files)
    assert paths == {"both": [b, a], "one": [a], "two": b}
    assert row.inputs == {"text": "a.png"}


def test_a_row_is_known_by_its_files_content_not_their_paths(tmp_path):
    for name, image in {"a.png": CLEAN, "copy.png": CLEAN, "b.png": GREY}.items():
        image.save(tmp_path / name)
    lines = [{"files": {"image": name}} for name in ("a.png", "copy.png", "b.png")]
    a, copy, b, empty, none = rows(tmp_path, *lines, {"files": {}}, {})
    assert a.digest == copy.digest != b.digest != empty.digest == none.digest


@pytest.mark.parametrize(
    ("line", "flags", "told"),
    [
        ({"files": {"image": "gone.png"}}, [], "line 2: .*gone.png: no such file"),
        ({"files": {"image": ["a.png", "p.jsonl"]}}, [], "line 2: .*p.jsonl: not an image"),
        ({"files": {"image": "."}}, [], "line 2: .*: not a file"),
        ({"files": {"image": []}}, [], "line 2: 'image' has no path"),
        ({"files": {"image": 3}}, [], "line 2: files"),
        ({"prompt": "a", "files": {"prompt": "a.png"}}, [], "line 2: `prompt` is given twice"),
        ({"files": {"image": "a.png"}}, ["image=a.png"], "line 2: `image` is given twice"),
        ({}, ["a.png"], "--file a.png: expected NAME=PATH"),
        ({}, ["image=gone.png"], "--file: .*gone.png: no such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_row_and_path(tmp_path, monkeypatch, line, flags, told):
    monkeypatch.chdir(tmp_path)
    CLEAN.save("a.png")
    with pytest.raises(InvalidRequest, match=told):
        rows(tmp_path, {}, line, flags=flags)


def test_pixels_that_were_not_the_checked_ones_or_have_no_range_are_refused(tmp_path):
    CLEAN.save(path := tmp_path / "a.tiff")
    found = input_files.from_flags([f"image={path}"])
    Image.new("F", (2, 2), 7.5).save(path)
    with pytest.raises(InvalidRequest, match="changed since the run began"):
        input_files.load(found)
    with pytest.raises(InvalidRequest, match="values from 0 to 1"):
        load("image", path)
