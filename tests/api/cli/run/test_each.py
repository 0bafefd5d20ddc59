"""`--each`, which makes a row of each file in a folder or a glob."""

import numpy as np
import pytest
from PIL import Image

from omnistage import Audio

WIDTHS = """
def f(image, prompt="", mask_image=None):
    return f"{prompt} {image.width} {mask_image.width if mask_image else ''}".strip()
"""


@pytest.fixture
def paint(folder):
    """Saves pictures of the given widths, by path, for a stage that returns their widths."""

    def paint(widths):
        for path, width in widths.items():
            (folder.path / path).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (width, 1)).save(folder.path / path)

    folder.use_function(WIDTHS)
    return paint


def test_a_folder_gives_its_pictures_in_natural_order_and_says_what_it_skipped(folder, paint):
    paint({"in [1]/b10.png": 3, "in [1]/B2.JPG": 2, "in [1]/a.png": 1, "in [1]/copy.png": 1})
    paint({"in [1]/.hidden.png": 8, "in [1]/sub/c.png": 9})
    (folder.path / "in [1]/about.txt").write_text("These are photos.\n" * 200)
    (folder.path / "in [1]/memo.wav").write_bytes(Audio(np.zeros(800), 8000).wav())
    said = folder.run("--each", "image=in [1]")
    assert "skipped 3 of another kind, such as in [1]/about.txt" in said
    names = {"a.png": "1", "B2.JPG": "2", "b10.png": "3", "copy.png": "1"}
    assert folder.results("image", "f.value") == [[f"in [1]/{k}", v] for k, v in names.items()]


def test_globs_reach_subfolders_and_a_name_given_again_adds_files_once(folder, paint):
    paint({"a/1.png": 1, "a/sub/1.png": 2, "a/3.jpg": 3, "b/4.png": 4})
    folder.run("--each=image=a/**/*.png", "--each=image=b", "--each=image=b/4.png")
    assert folder.results("f.value") == [["1"], ["2"], ["4"]]


def test_every_prompt_runs_with_every_file_and_with_the_shared_ones(folder, paint):
    paint({"in/a.png": 1, "in/b.png": 2, "mask.png": 9})
    table = folder.prompts("id,prompt,note\nq,blue,n", "rows.csv")
    folder.run("red", *table, "--each", "image=in", "--file", "mask_image=mask.png")
    rows = folder.results("f.value", "note", "id")
    assert [row[0] for row in rows] == ["red 1 9", "red 2 9", "blue 1 9", "blue 2 9"]
    assert [row[1:] for row in rows[2:]] == [["n", "q/a.png"], ["n", "q/b.png"]]


def test_several_names_are_paired_by_the_stems_of_their_files(folder, paint):
    paint({"in/a.jpg": 1, "in/b.jpg": 2, "masks/a.png": 11, "masks/b.png": 12})
    flags = ["--each=image=in", "--each=mask_image=masks", "--resume"]
    folder.run(*flags)
    assert folder.results("mask_image", "f.value") == [
        ["masks/a.png", "1 11"],
        ["masks/b.png", "2 12"],
    ]
    paint({"masks/c.png": 13})
    assert "masks/c.png has no `image`" in folder.run(*flags, status=2)
    paint({"in/a.png": 3})
    assert "two `image` are named 'a'" in folder.run(*flags, status=2)


def test_resume_runs_only_the_files_that_were_added(folder, paint):
    paint({"in/b.png": 2, "in/d.png": 4})
    folder.run("--each=image=in")
    before = folder.results()
    paint({"in/a.png": 1, "in/c.png": 3})
    assert "2 finished, 2 finished earlier" in folder.run("--each=image=in", "--resume")
    assert folder.results("f.value") == [["1"], ["2"], ["3"], ["4"]]
    assert folder.results()[1::2] == before


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--each=in"], "--each in: expected NAME=FOLDER"),
        (["--each=image=gone/"], "no such folder, and no file matches"),
        (["--each=image=in/*.jpg"], "no such folder, and no file matches"),
        (["--each=audio=in"], "no picture, sound or video for `audio`"),
        (["--each=image=bad"], "empty.png: not an image"),
        (["--each=image=in", "--file=image=in/a.png"], "`image` is given twice"),
        (["--each=image=in", "--prompts=rows.csv"], "rows.csv, line 2: `image` is given twice"),
    ],
)
def test_a_bad_flag_is_refused_before_loading(folder, paint, flags, told):
    paint({"in/a.png": 1, "bad/a.png": 1})
    (folder.path / "bad/empty.png").touch()
    folder.prompts("image\nin/a.png", "rows.csv")
    refused = folder.run(*flags, status=2)
    assert told in refused and "loading" not in refused
