import json
import os
import pty
import signal
import subprocess
import sys

import av
import diffusers
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from omnistage import InvalidRequest
from omnistage.cli.overrides import overridden
from omnistage.cli.run.rows import Prompts
from omnistage.orchestrator.config.loading import read_source
from omnistage.orchestrator.config.schema import load_config
from tests.families import FAMILIES
from tests.support import distance, eventually, function, gone, lines
from tests.support.diffusion import save_unet_pipeline

COMMAND = [sys.executable, "-m", "omnistage"]
RUN = ["run", "p.yaml", "--out", "out"]
CHECK = ["check", "p.yaml", "--run"]


class Folder:
    """A working folder with a pipeline that logs each prompt and draws a small picture."""

    def __init__(self, path):
        self.path = path
        defaults = {"log": str(path / "log"), "gate": str(path / "gate")}
        self.configure(f=function("picture", defaults=defaults))

    def configure(self, **stages):
        (self.path / "p.yaml").write_text(json.dumps({"stages": stages}))

    def start(self, *arguments, command=RUN, **options):
        command = [*COMMAND, *command, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.path, **pipes | options)

    def run(self, *arguments, status=0, command=RUN):
        with self.start(*arguments, command=command) as process:
            output = process.communicate(timeout=200)[0]
        assert process.returncode == status, output
        return output

    def prompts(self, text, name="prompts.txt"):
        (self.path / name).write_text(text)
        return "--prompts", name

    def lines(self, name):
        return lines(self.path / name)

    def records(self, out="out"):
        records = [json.loads(line) for line in self.lines(f"{out}/manifest.jsonl")]
        assert len({record["id"] for record in records}) == len(records)
        return {record["inputs"].get("prompt"): record for record in records}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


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
    folder.run("a", "kill", "flat", "b", status=1)
    failed = {prompt for prompt, record in folder.records().items() if record["error"]}
    assert failed == {"kill", "flat"} and len(folder.records()) == 4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_resume_after_a_signal_does_what_is_missing(folder, number):
    prompts = [*"abc", "gated", *"def"]
    with folder.start(*prompts) as process:
        eventually(lambda: len(folder.lines("out/manifest.jsonl")) == 3)
        assert "another run is writing" in folder.run(*prompts, "--resume", status=2)
        (stage,) = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: gone(stage.pid))
    with (folder.path / "out/manifest.jsonl").open("a") as manifest:
        manifest.write('{"format":1,"id":"torn')
    (folder.path / "gate").touch()
    folder.run(*prompts, "--resume")
    assert set(folder.records()) == set(prompts)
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


def test_users_text_stays_text_in_paths_and_on_the_terminal(folder):
    rows = [{"id": "../../up", "prompt": "[bold]x\x1b[2J"}, {"id": "../../UP", "prompt": "é" * 500}]
    output = folder.run(*folder.prompts("\n".join(map(json.dumps, rows)), "rows.jsonl"))
    assert "[bold]x" in output and "\x1b" not in output
    assert len(list((folder.path / "out").glob("up-*.png"))) == 2


def test_a_terminal_shows_text_while_it_streams(folder):
    folder.configure(teller=function("die_once"))
    rows = folder.prompts(json.dumps({"inputs": {"marker": str(folder.path / "go")}}))
    screen, terminal = pty.openpty()
    with folder.start(*rows, stdout=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        while b" ab" not in shown:  # the stage waits after these two letters
            shown += os.read(screen, 4096)
        assert b"teller" in shown and b"0 of 1 finished" in shown
        process.kill()
    os.close(screen)


@pytest.mark.system
def test_ten_thousand_prompts_run_in_flat_memory(folder):
    sizes = []
    with folder.start(*folder.prompts("\n".join(f"p{n}" for n in range(10_000)))) as process:
        for line in process.stdout:
            if line.startswith(("[1000/", "[9000/")):
                watched = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
                sizes.append(sum(each.memory_info().rss for each in watched))
    assert process.returncode == 0 and len(folder.records()) == 10_000
    assert sizes[1] - sizes[0] < 4 * 2**20


def read(tmp_path, data, name="p.txt"):
    (tmp_path / name).write_bytes(data)
    with (tmp_path / "spool").open("w+b") as spool:
        return [(r.inputs, r.params, r.seed) for r in Prompts([], tmp_path / name, spool)]


def test_prompt_files_as_people_save_them(tmp_path):
    clean = read(tmp_path, "a, b\n# é\n".encode())
    assert [inputs["prompt"] for inputs, _, _ in clean] == ["a, b", "# é"]
    for messy in ("\ufeffa, b\r\n\r\n  # é \t", "a, b\r# é\r"):
        assert read(tmp_path, messy.encode()) == clean
    row = '{"inputs": {"k": 1}, "params": {"f": {"n": 2}}, "seed": 7.0, "id": null}\r\n\n'
    assert read(tmp_path, row.encode("utf-8-sig")) == [({"k": 1}, {"f": {"n": 2}}, 7)]


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("p.txt", "é".encode("utf-16"), "save the file as UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "save the file as UTF-8"),
        ("p.txt", b"\n\n", "no prompts"),
        ("p.csv", b"prompt,seed", "expected a text file"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: expected one JSON object"),
        ("p.jsonl", b'{"promt": "a"}', "line 1: promt: unknown key 'promt'; did you mean 'prompt'"),
        ("p.jsonl", b'{"inputs": {"a": 1, "a": 2}}', "line 1: .* the key 'a' is given twice"),
        ("p.jsonl", b'{"seed": 1.5}', "line 1: seed"),
        ("p.jsonl", b'{"id": 1}\n{"id": "1"}', "line 2: an earlier row has the id '1'"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(tmp_path, name, data, told):
    with pytest.raises(InvalidRequest, match=told):
        read(tmp_path, data, name)


def test_set_reaches_the_servers_options():
    assert load_config(overridden(read_source("quickstart"), ["serve.max_n=4"])).serve.max_n == 4


def test_set_reads_values_as_they_were_meant():
    settings = ["writer.system=Note: 5 # {x}", "writer.defaults.top_p=1e-1", "writer.optional=true"]
    settings += ["writer.defaults.choices=[a, b]", "writer.device=cuda:1", "painter.model=./m"]
    stages = overridden(read_source("quickstart"), settings).data["stages"]
    writer = stages["writer"]
    assert (writer["system"], writer["optional"], writer["device"]) == (
        "Note: 5 # {x}",
        True,
        "cuda:1",
    )
    assert writer["defaults"] == {
        "raw": True,
        "temperature": 0,
        "top_p": 0.1,
        "choices": ["a", "b"],
    }
    assert stages["painter"]["model"] == os.path.abspath("m")


def test_set_finds_an_adapter_and_an_extension_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "500").mkdir()
    (tmp_path / "own.py").touch()
    settings = ["painter.lora_path=500", "painter.worker_extension=own.py:Own"]
    painter = overridden(read_source("quickstart"), settings).data["stages"]["painter"]
    assert painter["lora_path"] == str(tmp_path / "500")
    assert painter["worker_extension"] == f"{tmp_path / 'own.py'}:Own"


def test_check_draws_the_graph_and_refuses_a_bad_config():
    drawn = subprocess.check_output([*COMMAND, "check", "quickstart"], text=True)
    assert drawn.index("writer (text") < drawn.index("caption (") < drawn.index("painter (")
    assert "suggestion <- writer.text" in drawn
    command = [*COMMAND, "check", "quickstart", "--set", "painter.dtpe=x"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "did you mean 'dtype'" in refused.stderr


def test_a_signal_lets_a_running_prompt_finish_and_keeps_its_result(folder):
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
    folder.configure(f={"type": "function", "call": "./blend.py:blend"})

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


def test_check_run_says_each_stages_mode_and_tries_the_example(folder):
    assert "need --run" in folder.run("a", command=CHECK[:-1], status=2)
    assert "f: calls (`batched` is off" in folder.run(command=CHECK)
    assert folder.lines("log") == []
    assert "f: calls" in folder.run("a", command=CHECK)
    failed = folder.run("flaky", command=CHECK, status=1)
    assert "f: calls" in failed and "the example failed" in failed and "not yet" in failed
    assert folder.lines("log") == ["a", "flaky"]
    folder.configure(f=function("absent"))
    assert "absent" in folder.run(command=CHECK, status=2).splitlines()[-1]


@pytest.mark.parametrize(
    "code",
    [
        "import time; open('log', 'w'); time.sleep(60)",
        "import asyncio\nasync def f(prompt): open('log', 'w'); await asyncio.sleep(60)",
    ],
    ids=["loading", "running"],
)
def test_ctrl_c_ends_check_run_cleanly(folder, code):
    (folder.path / "slow.py").write_text(code)
    stages = {"f": {"type": "function", "call": "./slow.py:f"}}
    (folder.path / "p.yaml").write_text(json.dumps({"stages": stages, "drain_timeout": 0.1}))
    with folder.start("a", command=CHECK) as process:
        eventually((folder.path / "log").exists)
        (stage,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    assert process.returncode == 130 and gone(stage.pid)
    assert "Traceback" not in output and "failed" not in output


@pytest.mark.system
def test_image_to_image_is_checked_and_run_from_the_command_line(folder):
    model = save_unet_pipeline(diffusers.StableDiffusionImg2ImgPipeline, folder.path / "model")
    stage = {"type": "diffusion", "model": "./model", "device": "cpu", "rows_per_step": 4}
    folder.configure(p=stage | {"defaults": {"num_inference_steps": 4}})
    image = Image.radial_gradient("L").resize((32, 32))
    image.save(folder.path / "grey.png")
    example = ["noon", "--file", "image=grey.png"]
    undecided = folder.run(command=CHECK)
    assert "p: exclusive (until a first request" in undecided and "`warmup`" in undecided
    decided = folder.run(*example, command=CHECK)
    assert "p: merged (" in decided and "`warmup`" not in decided

    folder.run(*example, "--seed", "3")
    (file,) = folder.records()["noon"]["files"]
    stock = diffusers.DiffusionPipeline.from_pretrained(model)(
        "noon", image.convert("RGB"), num_inference_steps=4, generator=torch.manual_seed(3)
    )
    assert distance(Image.open(folder.path / "out" / file), stock.images[0]) <= 1


@pytest.mark.system
def test_a_video_model_is_run_into_an_mp4(folder):
    wan = FAMILIES["wan"]
    wan.build().save_pretrained(folder.path / "model")
    defaults = wan.defaults | {
        "num_inference_steps": 2,
        "fps": 8,
        "return_trajectory_latents": True,
    }
    folder.configure(p={"type": "diffusion", "model": "./model", "defaults": defaults})
    folder.run("forest")
    stage = folder.records()["forest"]["stages"]["p"]
    with av.open(folder.path / "out" / stage["video"][0]) as file:
        assert (file.streams.video[0].average_rate, file.streams.video[0].frames) == (8, 9)
    assert len(np.load(folder.path / "out" / stage["trajectories"][0]["latents"])) == 3
    assert stage["seconds"]["denoiser"] > 0
