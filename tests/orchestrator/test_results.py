"""A result's typed outputs, its files, and how a notebook shows it."""

import base64
import io
import json
import re

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

from omnistage import Audio, DiffusionOutput, FunctionOutput, Result, StageStats, TextOutput

RED = Image.new("RGB", (1024, 512), "red")
CELLS = [
    "from PIL import Image\nfrom omnistage import SyncOrchestrator\nSIDE = 8",
    "def swatch(prompt):\n    return Image.new('RGB', (SIDE, SIDE), prompt)",
    "omni = SyncOrchestrator({'stages': {'swatch': swatch}})\nomni.start()",
    "omni.generate('blue')",
    "omni.close()",
]


def result_of(**outputs):
    stats = {stage: StageStats(0, 1, 1, 0) for stage in outputs}
    return Result("r", 7, outputs, stats, {stage: {} for stage in outputs}, ["a <warning>"])


def pictures(html):
    found = re.findall(r'<img src="data:image/png;base64,([^"]+)"', html)
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def test_an_output_is_fetched_with_its_type_and_another_type_is_refused():
    result = result_of(f=FunctionOutput(1), each=[FunctionOutput(2)])
    assert result.output("f", FunctionOutput).value == 1
    assert result.output("each", list[FunctionOutput]) == [FunctionOutput(2)]
    for stage, kind in (("f", TextOutput), ("each", FunctionOutput), ("each", list[TextOutput])):
        with pytest.raises(TypeError, match=rf"stage '{stage}' is a (list\[)?FunctionOutput"):
            result.output(stage, kind)


def test_a_saved_result_has_every_value_and_overwrites_no_other(tmp_path):
    value = {"text": "é", "array": np.arange(3), "sound": Audio(np.zeros(80, np.float32), 8000)}
    result = result_of(p=DiffusionOutput(images=[RED], seeds=[7]), f=FunctionOutput(value))
    first, second = result.save(tmp_path / "new"), result.save(tmp_path / "new")
    saved = json.loads(first.read_text())
    assert (saved["seed"], saved["warnings"], saved["stats"]["p"]["run_s"]) == (
        7,
        ["a <warning>"],
        1,
    )
    (picture,), kept = saved["outputs"]["p"]["images"], saved["outputs"]["f"]["value"]
    assert Image.open(first.parent / picture).tobytes() == RED.tobytes()
    assert kept["text"] == "é" and np.load(first.parent / kept["array"]).tolist() == [0, 1, 2]
    assert Audio.read(first.parent / kept["sound"]).sample_rate == 8000
    assert first != second and len([*first.parent.iterdir()]) == 8


def test_a_notebook_gets_small_pictures_players_and_text_that_stays_text():
    frames = [Image.new("RGB", (16, 16))] * 2
    html = result_of(
        p=DiffusionOutput(images=[RED] * 20),
        v=DiffusionOutput(video=[frames], fps=8),
        f=[FunctionOutput({"<b>": "<script>", "clip": Audio(np.zeros(80, np.float32), 8000)})],
        odd=FunctionOutput([Image.new("RGB", (0, 0)), np.zeros(10**6), [0.5] * 10**6]),
    )._repr_html_()
    assert [each.size for each in pictures(html)] == [(512, 256)] * 16 and "and 4 more" in html
    assert "<video controls" in html and "<audio controls" in html and len(html) < 100_000
    assert all(f"&lt;{text}&gt;" in html for text in ("script", "b", "warning"))


@pytest.mark.system
def test_a_function_of_a_notebook_is_a_stage_and_its_result_shows_itself(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    (picture,) = pictures(notebook.cells[3].outputs[-1].data["text/html"])
    assert picture.size == (8, 8) and picture.getpixel((0, 0)) == (0, 0, 255)
