"""`omnistage run`, from its arguments to the files that it leaves."""

import json
import os
import signal

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.families import FAMILIES
from tests.support import eventually, function, gone


def test_one_failed_prompt_loses_no_other_and_resume_redoes_only_that(folder):
    output = folder.run("a", "flaky", "ccc", status=1)
    assert "2 finished, 1 failed" in output and "not yet" in output
    records = folder.records()
    assert records["flaky"]["error"]["type"] == "StageError" and records["a"]["format"] == 1
    (file,) = records["ccc"]["files"]
    assert Image.open(folder.path / "out" / file).getpixel((0, 0)) == (3, 0, 0)

    (folder.path / "gate").touch()
    (folder.path / "out" / records["a"]["files"][0]).unlink()
    folder.run("ccc", "--resume", "flaky", "a")
    assert sorted(folder.lines("log")) == ["a", "a", "ccc", "flaky", "flaky"]
    again = folder.records()
    assert again["ccc"] == records["ccc"] and again["flaky"]["error"] is None
    assert again["flaky"]["seed"] == records["flaky"]["seed"]


def test_a_prompt_that_kills_its_stage_or_cannot_be_saved_loses_no_other(folder):
    folder.use_picture(inline=False)
    folder.run("a", "kill", "flat", "b", status=1)
    failed = {prompt for prompt, record in folder.records().items() if record["error"]}
    assert failed == {"kill", "flat"} and len(folder.records()) == 4


# After these signals, the command waits some seconds for the stuck stage before it kills it.
SLOW = [pytest.param(n, marks=pytest.mark.system) for n in (signal.SIGTERM, signal.SIGINT)]


@pytest.mark.parametrize("number", [signal.SIGKILL, *SLOW])
@pytest.mark.real_processes
def test_resume_after_a_signal_does_what_is_missing(folder, number):
    folder.use_picture(inline=False, drain_timeout=0.1)
    prompts = [*"abc", "gated", *"def"]
    with folder.start(*prompts) as process:
        eventually(lambda: len(folder.lines("out/manifest.jsonl")) == 3)
        assert "another run is writing" in folder.run(*prompts, "--resume", status=2)
        (stage,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: gone(stage.pid))
    if number != signal.SIGKILL:
        statuses = ["finished"] * 3 + ["not run"] * 4
        assert folder.results("prompt", "status") == [
            *map(list, zip(prompts, statuses, strict=True))
        ]
    with (folder.path / "out/manifest.jsonl").open("a") as manifest:
        manifest.write('{"format":1,"id":"torn')
    (folder.path / "gate").touch()
    folder.run(*prompts, "--resume", "--set=f.inline=true")
    assert set(folder.records()) == set(prompts)
    assert folder.results("prompt", "status") == [[prompt, "finished"] for prompt in prompts]
    assert [folder.lines("log").count(prompt) for prompt in "abcdef"] == [1] * 6


def test_earlier_results_are_never_overwritten_and_a_change_is_refused(folder):
    rows = folder.prompts('{"id": 1, "prompt": "a"}\n{"id": 2, "prompt": "b"}', "rows.jsonl")
    folder.run(*rows, "--seed", "1")
    before = folder.lines("out/manifest.jsonl")
    assert "earlier results" in folder.run(*rows, status=2)
    assert "in stages.f" in folder.run(*rows, "--resume", "--set", "f.defaults.log=other", status=2)
    assert "seed was 1" in folder.run(*rows, "--resume", "--seed", "2", status=2)
    assert "2 finished earlier" in folder.run(*rows, "--resume")
    rows = folder.prompts('{"id": 1, "prompt": "other"}', "rows.jsonl")
    assert "row '1' has changed" in folder.run(*rows, "--resume", status=2)
    assert folder.lines("out/manifest.jsonl") == before
    (folder.path / "out/manifest.jsonl").unlink()
    assert "earlier results" in folder.run(*rows, status=2)


def test_seeds_differ_by_row_and_do_not_depend_on_order(folder):
    prompts = [*"abcdefgh", "a"]
    folder.run(*folder.prompts("\n".join(prompts)), "--seed", "5")
    folder.run(*folder.prompts("\n".join(prompts[:5:-1])), "--seed", "5", "--out", "two")
    folder.run(*folder.prompts("\n".join(prompts[::-1])), "--resume", "--out", "two")
    one, two = (
        {(r["id"], r["seed"]) for r in map(json.loads, folder.lines(f"{out}/manifest.jsonl"))}
        for out in ("out", "two")
    )
    assert one == two and len({seed for _, seed in one}) == 9
    folder.run("a", "--seed", "5", "--out", "three")
    assert folder.records("three")["a"]["seed"] == 5


@pytest.mark.system
@pytest.mark.real_processes
def test_ten_thousand_prompts_run_in_flat_memory(folder):
    folder.use_picture(inline=False)
    sizes = []
    with folder.start(*folder.prompts("\n".join(f"p{n}" for n in range(10_000)))) as process:
        for line in process.stdout:
            if line.startswith(("[1000/", "[9000/")):
                processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                sizes.append(sum(each.memory_info().rss for each in processes))
    assert process.returncode == 0 and len(folder.records()) == 10_000
    assert sizes[1] - sizes[0] < 4 * 2**20


def test_a_signal_lets_a_running_prompt_finish_and_keeps_its_result(folder):
    folder.use_picture(inline=False)
    with folder.start("gated") as process:
        eventually(lambda: folder.lines("log"))
        process.terminate()
        while "closing" not in process.stdout.readline():
            assert process.poll() is None
        (folder.path / "gate").touch()
        assert "1 finished" in process.communicate(timeout=60)[0]
    assert process.returncode == 143 and folder.records()["gated"]["error"] is None


def test_input_files_reach_the_stage_and_resume_notices_an_edit(folder):
    (folder.path / "blend.py").write_text(
        "from PIL import Image\ndef blend(image, over): return Image.blend(image, over[1], 0.5)"
    )
    folder.configure({"f": {"type": "function", "call": "./blend.py:blend", "inline": True}})

    def paint(name, red):
        Image.new("RGB", (40, 40), (red, 0, 0)).save(folder.path / name)

    def reds():
        records = [json.loads(line) for line in folder.lines("out/manifest.jsonl")]
        files = [folder.path / "out" / name for record in records for name in record["files"]]
        return sorted(Image.open(file).getpixel((0, 0))[0] for file in files)

    for name, red in {"a.png": 20, "b.png": 40, "cut.bmp": 0, "over.png": 100}.items():
        paint(name, red)
    os.truncate(folder.path / "cut.bmp", 200)
    rows = [{"files": {"image": name}} for name in ("a.png", "b.png", "cut.bmp")]
    rows[0]["id"] = "named"
    arguments = [*folder.prompts("\n".join(map(json.dumps, rows)), "rows.jsonl"), "--resume"]
    arguments += ["--file", "over=cut.bmp", "--file", "over=gone.png"]
    refused = folder.run(*arguments, status=2)
    assert "gone.png: no such file" in refused and "loading" not in refused
    arguments[-3::2] = ["over=over.png"] * 2
    assert "cut.bmp: image file is truncated" in folder.run(*arguments, status=1)
    assert reds() == [60, 70]
    records = {r["id"]: r for r in map(json.loads, folder.lines("out/manifest.jsonl"))}
    assert records["named"]["input_files"] == {
        "over": [str(folder.path / "over.png")] * 2,
        "image": str(folder.path / "a.png"),
    }

    paint("cut.bmp", 0)
    paint("b.png", 60)
    assert "2 finished, 1 finished earlier" in folder.run(*arguments)
    assert reds() == [50, 60, 70, 80]
    paint("a.png", 21)
    assert "'named' or one of its files has changed" in folder.run(*arguments, status=2)


@pytest.mark.system
def test_a_video_model_is_run_into_an_mp4(folder):
    wan = FAMILIES["wan"]
    wan.build().save_pretrained(folder.path / "model")
    defaults = wan.defaults | {
        "num_inference_steps": 2,
        "fps": 8,
        "return_trajectory_latents": True,
    }
    stage = {"type": "diffusion", "model": "./model", "inline": True, "max_batch_size": 1}
    folder.configure({"p": stage | {"defaults": defaults}})
    folder.run("forest")
    stage = folder.records()["forest"]["stages"]["p"]
    with av.open(folder.path / "out" / stage["video"][0]) as file:
        assert (file.streams.video[0].average_rate, file.streams.video[0].frames) == (8, 9)
    assert len(np.load(folder.path / "out" / stage["trajectories"][0]["latents"])) == 3
    assert stage["seconds"]["denoiser"] > 0


def test_a_job_with_a_result_cache_runs_only_the_stage_that_was_edited(folder):
    late = {"type": "function", "call": "./late.py:late", "inputs": {"image": "f.value"}}
    early = function("picture", reuse=True)
    folder.configure({"f": early, "late": late | {"reuse": True}}, result_cache="cache")
    for out, side in (("first", "width"), ("again", "size")):
        (folder.path / "late.py").write_text(f"def late(image):\n    return image.{side}\n")
        printed = folder.run("a", "b", command=("run", "p.yaml", "--out", out))
    stages = folder.records("again")["a"]["stages"]
    assert (stages["f"]["reused"], stages["late"]["reused"]) == (True, False)
    assert stages["late"]["value"] == [4, 4]
    assert f"add: --seed {folder.records('again')['a']['run_seed']}" in printed
