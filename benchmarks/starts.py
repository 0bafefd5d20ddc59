"""Times a start: to the quick start's first picture, and from a stage's death to its next token."""

import json
import operator
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil
from huggingface_hub.constants import HF_HOME
from PIL import Image

from omnistage import SyncOrchestrator, TextDelta
from omnistage.workers.diffusion.warmup.saved_costs import timings_folder

from .peers.scores import contest
from .quickstart import script_settings, stage_settings
from .race import same_pictures, text_stage
from .text import MODEL

SENTENCE, SEED = "dunes at noon", "7"

TOKENS = 64


def _first_picture(command: list[str], folder: str) -> tuple[list[Image.Image], float]:
    """Run a program, and return the picture that it saves and the seconds until it had."""
    began = time.time()
    subprocess.run(command, check=True, capture_output=True)
    (file,) = Path(folder).glob("*.png")
    return [Image.open(file).copy()], file.stat().st_mtime - began


def run_first_picture(repeats: int, device: str) -> None:
    """Race two new processes. The warm-up round fills the caches of files and of timings."""

    def scripted(_: int) -> tuple[list[Image.Image], float]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [json.dumps(script_settings(device)), SENTENCE, SEED, f"{folder}/a.png"]
            module = f"{__package__}.plain_script"
            return _first_picture([sys.executable, "-m", module, *arguments], folder)

    def ours(_: int) -> tuple[list[Image.Image], float]:
        with tempfile.TemporaryDirectory() as folder:
            flags = [f"--set={each}" for each in stage_settings(device)]
            arguments = ["quickstart", SENTENCE, "--seed", SEED, "--out", folder, *flags]
            return _first_picture([sys.executable, "-m", "omnistage", "run", *arguments], folder)

    def unmeasured(round: int) -> tuple[list[Image.Image], float]:
        shutil.rmtree(timings_folder(), ignore_errors=True)
        return ours(round)

    contenders = {
        "plain script": scripted,
        "omnistage run": ours,
        "omnistage run, with no saved timings": unmeasured,
    }
    # The timings that are deleted must not be the user's own. The models stay where they are.
    with (
        tempfile.TemporaryDirectory() as caches,
        patch.dict(os.environ, XDG_CACHE_HOME=caches, HF_HOME=HF_HOME),
    ):
        contest("From the command to the first picture", contenders, 2 * repeats, same_pictures)


def _text(omni: SyncOrchestrator, *, kill: bool) -> tuple[str, float]:
    """Stream an answer. Return it, and when its first token came, or the first after a kill."""
    params = {"w": {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}}
    text, first_at, killed_at = "", 0.0, 0.0
    restarts = omni.health()["w"][0].restarts
    with omni.stream("Describe a lighthouse.", params=params) as events:
        for event in events:
            if not isinstance(event, TextDelta):
                continue
            now, text = time.perf_counter(), text + event.text
            if kill and not killed_at:
                killed_at = time.perf_counter()
                os.kill(omni.health()["w"][0].pid, signal.SIGKILL)
            elif not first_at:
                # A token that was on its way at the kill does not count.
                (health,) = omni.health()["w"]
                if health.state == "ready" and health.restarts == restarts + kill:
                    first_at = now
    return text, first_at - killed_at


def _idle_standby() -> psutil.Process:
    """Wait until the one standby process has done its imports, and return it."""
    for _ in range(240):
        for child in psutil.Process().children():
            if "(standby)" in " ".join(child.cmdline()) and not child.cpu_percent(1):
                return child
        time.sleep(0.5)
    raise SystemExit("no standby process has started")


def run_restart(repeats: int, device: str) -> None:
    """Race a restart against a cold start of the same stage."""

    def cold(_: int) -> tuple[str, float]:
        began = time.perf_counter()
        with text_stage(MODEL, device, "float32") as omni:
            text, first_at = _text(omni, kill=False)
        return text, first_at - began

    def restarted(_: int) -> tuple[str, float]:
        with text_stage(MODEL, device, "float32") as omni:
            sizes.append(_idle_standby().memory_full_info().uss)
            return _text(omni, kill=True)

    def without_standby(_: int) -> tuple[str, float]:
        with text_stage(MODEL, device, "float32", standby=False) as omni:
            return _text(omni, kill=True)

    sizes: list[int] = []
    contenders = {
        "a cold start": cold,
        "a restart": restarted,
        "a restart, with `standby: false`": without_standby,
    }
    contest("To a text stage's next token", contenders, repeats, operator.eq)
    print(f"| The standby's private memory | | {max(sizes) / 1e6:.0f} MB | | |", flush=True)
