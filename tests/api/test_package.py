import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from PIL import Image

import omnistage
from tests.support import ROOT
from training.pixel_check import read


def test_importing_and_checking_a_config_loads_no_model_library():
    script = (
        "import sys, omnistage, omnistage.cli.main; omnistage.Orchestrator('quickstart');"
        "print({'torch', 'transformers', 'diffusers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/python-api.md").read_text()
    assert [name for name in omnistage.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_every_option_is_documented():
    from omnistage.stages.options.serving import Route, Routes, ServeOptions
    from omnistage.stages.types import STAGE_TYPES
    from omnistage.stages.types.text import TextRequest

    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    kinds = (*STAGE_TYPES.values(), TextRequest, ServeOptions, Routes, Route)
    names = {name for kind in kinds for name in kind.__struct_fields__}
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.system
def test_the_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/stream.py"], text=True)
    assert "night sky over sea" in output and "4 pictures" in output


@pytest.mark.system
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_runs_the_quick_start_from_any_folder(way, tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info"))
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", source)  # by way of the sdist
        (target,) = (tmp_path / "dist").glob("*.whl")
    else:
        run("git", "init", "--quiet", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "t", cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--quiet", target)
    shutil.rmtree(source)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"omnistage"}
    # Borrows the dependencies. A path added this way does not bring the editable install along.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(tmp_path / "env/bin/omnistage", "run", "quickstart", "noon by the sea")
    (picture,) = tmp_path.glob("out/*/*.png")
    assert read(Image.open(picture)) == ("noon", "sea")
