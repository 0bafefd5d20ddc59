"""The Ray Data recipe, on a real cluster in a network namespace that has only loopback."""

import io
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from benchmarks.peers.isolation import UNSHARE, isolated
from tests.support import ROOT
from training.pixel_check import read

EXAMPLE = ROOT / "examples/ray_data.py"
SCENES = [("dawn", "mountains"), ("noon", "forest"), ("sunset", "sea"), ("night", "desert")]
# The example's two actors take a CPU each, and reading and writing need a third.
HEAD = "--head --node-ip-address=127.0.0.1 --num-cpus=3 --include-dashboard=false"
HEAD += " --object-store-memory=200000000"


def test_the_manual_shows_the_example_as_it_is():
    assert EXAMPLE.read_text() in (ROOT / "docs/reference/jobs.md").read_text()


@pytest.mark.system
@pytest.mark.timeout(600)
def test_every_row_gets_its_own_picture_and_a_bad_row_only_an_error(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "ip", "link"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    scenes = SCENES * 18  # more than one batch
    rows = pd.DataFrame({"prompt": [f"{time} sky over {place}" for time, place in scenes]})
    rows["seed"], rows["number"] = [-1, *range(1, len(rows))], range(len(rows))
    rows.to_csv(tmp_path / "rows.csv", index=False)

    ray = shlex.quote(str(Path(sys.executable).with_name("ray")))
    job = shlex.join([sys.executable, str(EXAMPLE), "rows.csv", "out"])
    script = f"{ray} get-auth-token --generate >/dev/null && {ray} start {HEAD} && {job}"
    assert isolated(["sh", "-c", script], cwd=tmp_path) == 0

    out = pd.read_parquet(tmp_path / "out").sort_values("number", ignore_index=True)
    pd.testing.assert_frame_equal(out[list(rows)], rows)
    assert "seed" in out["error"][0] and out["error"][1:].isna().all()
    assert list(out["caption"][1:]) == list(rows["prompt"][1:])
    painted = [read(Image.open(io.BytesIO(png))) for png in out["png"][1:]]
    right = sum(got == scene for got, scene in zip(painted, scenes[1:], strict=True))
    assert right >= 0.9 * len(painted)
