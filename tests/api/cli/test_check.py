"""`omnistage check`, with and without `--run`."""

import signal

import diffusers
import psutil
import pytest
import torch
from PIL import Image

from tests.support import distance, eventually, function, gone
from tests.support.diffusion import save_unet_pipeline

CHECK = ["check", "p.yaml", "--run"]


def test_check_draws_the_graph_and_refuses_a_bad_config(cli):
    drawn = cli("check", "quickstart")
    assert drawn.index("writer (text") < drawn.index("caption (") < drawn.index("painter (")
    assert "text <- writer.text" in drawn
    assert "did you mean 'dtype'" in cli("check", "quickstart", "--set", "painter.dtpe=x", status=2)


def test_check_run_says_each_stages_mode_and_tries_the_example(folder):
    assert "need --run" in folder.run("a", command=CHECK[:-1], status=2)
    assert "f: calls (`batched` is off" in folder.run(command=CHECK)
    assert folder.lines("log") == []
    assert "f: calls" in folder.run("a", command=CHECK)
    failed = folder.run("flaky", command=CHECK, status=1)
    assert "f: calls" in failed and "the example failed" in failed and "not yet" in failed
    assert folder.lines("log") == ["a", "flaky"]
    folder.configure({"f": function("absent")})
    assert "absent" in folder.run(command=CHECK, status=2).splitlines()[-1]


@pytest.mark.parametrize(
    "code",
    [
        "import time; open('log', 'w'); time.sleep(60)",
        "import asyncio\nasync def f(prompt): open('log', 'w'); await asyncio.sleep(60)",
    ],
    ids=["loading", "running"],
)
@pytest.mark.real_processes
def test_ctrl_c_ends_check_run_cleanly(folder, code):
    (folder.path / "slow.py").write_text(code)
    folder.configure({"f": {"type": "function", "call": "./slow.py:f"}}, drain_timeout=0.1)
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
    folder.configure({"p": stage | {"defaults": {"num_inference_steps": 4}, "inline": True}})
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
