"""The examples that train something, run as a user runs them."""

import re
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT
from training.pixel_check import read

pytestmark = pytest.mark.system


def run(name, *args, cwd):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.check_output(command, cwd=cwd, text=True)


def rounds(*args, cwd):
    output = run("rl_rollouts.py", *args, cwd=cwd)
    found = re.findall(r"weight version (\d+), mean reward (\S+)", output)
    return [int(version) for version, _ in found], np.array([float(mean) for _, mean in found])


def test_rollouts_raise_the_reward_as_the_weight_versions_count_up(tmp_path):
    versions, rewards = rounds(cwd=tmp_path)
    assert versions == list(range(12))
    # With fixed weights, a round's mean has a standard deviation of about 0.03.
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.2


def test_without_learning_fresh_rollouts_earn_no_more(tmp_path):
    versions, rewards = rounds("--learning-rate", "0", "--rounds", "6", cwd=tmp_path)
    assert versions == list(range(6))
    assert len(set(rewards)) > 1
    assert abs(rewards[-3:].mean() - rewards[:3].mean()) < 0.08


def test_each_style_tints_the_same_landscapes_its_own_way(tmp_path):
    run("lora_styles.py", "sheets/new", cwd=tmp_path)
    sheet = np.asarray(Image.open(tmp_path / "sheets/new/lora_styles.png"))
    tiles = sheet[:, 64:].reshape(4, 64, 3, 64, 3).swapaxes(1, 2)  # without the labels
    kinds = [read(Image.fromarray(tile)) for tile in tiles[0]]
    assert kinds == [("dawn", "mountains"), ("noon", "forest"), ("sunset", "sea")]

    tiles = tiles.astype(float)
    for one, other in combinations(tiles, 2):
        assert np.abs(one - other).mean(axis=(1, 2, 3)).min() > 10

    plain, sepia, ice, mixed = (tiles[..., 0] - tiles[..., 2]).mean(axis=(2, 3))  # red over blue
    assert sepia.min() > 30 and ice.max() < -30
    assert sepia.mean() - 30 > plain.mean() > ice.mean() + 30
    assert (sepia - 20 > mixed).all() and (mixed > ice + 20).all()

    # A flat tint or noise would pass the checks on colour, but would lose the scene's shapes.
    for own, *styled in tiles.mean(axis=-1).reshape(4, 3, -1).swapaxes(0, 1):
        assert np.corrcoef(own, styled)[0, 1:].min() > 0.85
