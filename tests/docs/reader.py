"""A reader's folder: the files that the manual takes for granted, and those that a page gives."""

import tomllib

import numpy as np
from PIL import Image

from omnistage import Audio
from tests.docs.manual import on
from tests.support import ROOT


def lay_out(folder, page):
    (folder / "stage_configs").symlink_to(ROOT / "stage_configs")
    (folder / "photos").mkdir()
    for name, colour in {"photo": "navy", "mask": "white", "photos/door": "red"}.items():
        Image.new("RGB", (64, 64), colour).save(folder / f"{name}.png")
    (folder / "question.wav").write_bytes(Audio(np.zeros(16_000), 16_000).wav())
    (folder / "prompts.txt").write_text("a harbour\ndunes at noon\n")
    (folder / "notes").mkdir()
    (folder / "notes/launch.txt").write_text("The launch is on the third of May.\n")

    # Only configs name these, and the check of a config does not open them.
    (folder / "my-diffusers-folder").mkdir()
    (folder / "flux1-schnell-Q8_0.gguf").touch()
    (folder / "mine.py").touch()

    for example in on(page):
        if example.file:
            assert not (folder / example.file).exists(), f"{example}: the name is taken"
            (folder / example.file).write_text(example.text)
        elif example.kind == "toml":
            _install(folder, tomllib.loads(example.text)["project"]["entry-points"])


def _install(folder, groups):
    """Leaves what pip would of a package with these entry points."""
    (package := folder / "own-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: own\nVersion: 1\n")
    with (package / "entry_points.txt").open("w") as file:
        for group, entries in groups.items():
            print(f"[{group}]", *map(" = ".join, entries.items()), sep="\n", file=file)
