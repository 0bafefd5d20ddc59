"""A reader's folder: the files that the manual takes for granted, and those that a page gives."""

import tomllib

import numpy as np
from PIL import Image

from omnistage import Audio
from tests.docs.manual import on


def provide(folder):
    """Write the files that the reference takes for granted."""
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


def lay_out(folder, page):
    """Write the page's own files. Of a file that the page gives twice, write the first version."""
    taken = {file.name for file in folder.iterdir()}
    for example in reversed(on(page)):
        if example.file:
            assert example.file not in taken, f"{example}: the name is taken"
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
