"""Starts the painter with loading options, and draws the expected picture with stock diffusers."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline

from omnistage import ConfigError, SyncOrchestrator
from tests.support import PAINTER

SMALL = {
    "prompt": "dawn sky over sea",
    "height": 64,
    "width": 64,
    "max_sequence_length": 8,
    "num_inference_steps": 2,
}
WEIGHTS = "diffusion_pytorch_model.safetensors"
TRANSFORMER = PAINTER / "transformer" / WEIGHTS


def stage(model=PAINTER, **options):
    """Return a config that skips the trial of batching, which takes longer than the loading."""
    fixed = {"type": "diffusion", "device": "cpu", "inline": True, "max_batch_size": 1}
    return {"stages": {"p": fixed | {"model": str(model), **options}}}


def served(model=PAINTER, ask=SMALL, **options):
    """Serve one request, and return the stage's output and its replica's health."""
    with SyncOrchestrator(stage(model, **options)) as omni:
        return omni.generate(ask, seed=1)["p"], omni.health()["p"][0]


def drawn(pipe, ask=SMALL):
    return pipe(**ask, generator=torch.Generator("cpu").manual_seed(1))[0][0]


def painter(**kwargs):
    return DiffusionPipeline.from_pretrained(PAINTER, **kwargs)


def refusal(model=PAINTER, **options):
    with pytest.raises(ConfigError) as refused:
        SyncOrchestrator(stage(model, **options)).start()
    return str(refused.value)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_cached(folder, cache, repository, commit, branch="main"):
    """Lays a folder out as the hub's cache does. Returns the arguments that read only that."""
    home = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, home / "snapshots" / commit)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / branch).write_text(commit)
    return {"cache_dir": str(cache), "local_files_only": True}
