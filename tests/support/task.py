"""Starts task stages, and compares their results with the stock pipeline's."""

from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from transformers import pipeline

from omnistage import Audio, Request, SyncOrchestrator

SPEECH = "automatic-speech-recognition"
TEXTS = ["the cat", "a red dog ran by the blue sea", "this is a mat"]


def inline(model, **options):
    stage = {"type": "task", "model": model, "inline": True, **options}
    return SyncOrchestrator({"stages": {"t": stage}})


def asking(name, values, **params):
    return [Request({name: value}, params={"t": params}) for value in values]


def batches(results):
    return [result.stats["t"].largest_batch for result in results]


def assert_same(got, wanted):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        got, wanted = [got[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple):
        for mine, stock in zip(got, wanted, strict=True):
            assert_same(mine, stock)
    elif isinstance(wanted, float | np.floating | np.ndarray | torch.Tensor):
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, atol=2e-5)
    elif isinstance(wanted, Image.Image):
        assert got.tobytes() == wanted.tobytes()
    else:
        assert got == wanted


def assert_stock(results, task, model, values, **params):
    stock = pipeline(task, model)
    for result, value in zip(results, values, strict=True):
        wanted = stock(value.mono(16_000) if isinstance(value, Audio) else value, **params)
        assert len(wanted)
        assert_same(result["t"].value, wanted)


@contextmanager
def rows_through(kind):
    """Collect the batch size of each forward of an inline stage's module of this class."""
    rows = []

    def note(module, _, output):
        if type(module).__name__ == kind:
            rows.append(len(output if isinstance(output, torch.Tensor) else output[0]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield rows
