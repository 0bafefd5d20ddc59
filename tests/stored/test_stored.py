"""Files that earlier versions wrote still open. The samples beside this file must never change.

config_1/opened.json holds the values that the first release read from config_1/pipeline.yaml. In
manifest_1 it finished three of five rows and failed one. The last line was then cut short as by
a kill, and the folders in the manifest's paths were renamed.

manifest_2 holds the results of the same job with digests of version 2: four rows finished, and one
failed. Its folders were renamed too.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from omnistage.orchestrator.config.schema import load_config
from tests.support import lines

HERE = Path(__file__).resolve().parent
RESUME = ["run", "pipeline.yaml", "--prompts", "rows.jsonl", "--out", "out", "--resume"]


def restricted(value, like):
    """`value` without the options that later releases added."""
    if isinstance(like, dict):
        return {key: restricted(value[key], part) for key, part in like.items()}
    if isinstance(like, list):
        return [restricted(*pair) for pair in zip(value, like, strict=True)]
    return value.replace(str(HERE / "config_1"), ".") if isinstance(value, str) else value


def test_a_config_of_format_1_opens_with_every_value():
    expected = json.loads((HERE / "config_1/opened.json").read_text())
    config = load_config(HERE / "config_1/pipeline.yaml")
    opened = msgspec.to_builtins({key: getattr(config, key) for key in expected})
    assert restricted(opened, expected) == expected


@pytest.fixture
def job(tmp_path):
    return shutil.copytree(HERE / "manifest_1", tmp_path, dirs_exist_ok=True)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("rescued", [False, True])
def test_a_job_of_format_1_resumes_without_repeating_a_finished_row(cli, job, rescued):
    finished = [line for line in lines(job / "out/manifest.jsonl") if '"error":null' in line]
    files = {path: path.read_bytes() for path in (job / "out").glob("*-stamp-*")}
    flags = []
    if rescued:
        edit(job / "pipeline.yaml", "inline: true", "inline: true\n    retries: 0")
        edit(job / "pipeline.yaml", "max_batch_size: 2", "max_batch_size: 1")
        flags = ["--set", "stamp.replicas=2", "--set", "writer.prefill_chunk=16"]
    assert "2 finished, 3 finished earlier" in cli(*RESUME, *flags)
    assert sorted(lines(job / "calls.txt")) == ["w4", "w5"]
    after = lines(job / "out/manifest.jsonl")
    assert after[:3] == finished and all(path.read_bytes() == files[path] for path in files)
    new = {row["inputs"]["prompt"]: row for row in map(json.loads, after[3:])}
    # The failed row keeps the id, the seed and the words that the first release gave it.
    assert (new["w4"]["id"], new["w4"]["seed"]) == ("9a453b8edf21d9ff", 219696769056404)
    assert new["w4"]["stages"]["stamp"]["value"]["text"].split() == ["w1"] * 3
    assert "0 finished, 5 finished earlier" in cli(*RESUME, *flags)


def test_a_job_of_format_1_refuses_a_change_of_its_results(cli, job):
    assert "in stages.writer." in cli(*RESUME, "--set", "writer.defaults.max_tokens=4", status=2)
    assert "in stages.writer." in cli(*RESUME, "--set", "writer.dtype=bfloat16", status=2)
    assert "--want" in cli(*RESUME, "--want", "writer", status=2)
    edit(job / "model/config.json", "1e-06", "1e-05")
    assert "the model has changed" in cli(*RESUME, status=2)
    edit(job / "pipeline.yaml", "temperature: 0", "temperature: 1")
    assert "in stages.writer." in cli(*RESUME, status=2)
    assert not (job / "calls.txt").exists()


def test_a_job_with_digests_of_version_2_resumes_and_refuses_a_change(cli, job):
    shutil.rmtree(job / "out")
    shutil.copytree(HERE / "manifest_2/out", job / "out")
    assert "in stages.writer." in cli(*RESUME, "--set", "writer.defaults.max_tokens=4", status=2)
    resumed = cli(*RESUME, "--set", "stamp.max_batch_size=1")
    assert "1 finished, 4 finished earlier" in resumed and "new code" not in resumed
    assert lines(job / "calls.txt") == ["w4"]
