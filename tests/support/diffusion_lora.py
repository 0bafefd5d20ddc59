"""Adapters for a tiny family, and checks that a stage survives changes to them."""

import threading
from contextlib import contextmanager

from peft.tuners.tuners_utils import BaseTunerLayer

from omnistage.workers.diffusion import engine
from tests.families import TOLERANCE, gap
from tests.support.lora_files import ATTENTION, MODELS, VISIBLE, own_shapes, pairs, write

A, B, WORDS = {"a": 1.0}, {"b": 1.0}, {"words": 1.0}
CLIP = r"[qkv]_proj$|fc[12]$"


def adapters(name, folder):
    """`a` and `b` share some layers and not others. `words` is for the text encoder alone."""
    pipe = MODELS[name].build()
    denoiser = "unet" if "unet" in pipe.components else "transformer"
    patterns = {
        "a": {denoiser: ATTENTION},
        "b": {denoiser: r"to_v$|net\.2$"},
        "words": {"text_encoder": CLIP},
    }
    return {
        own: write(folder / f"{own}.safetensors", pairs(own_shapes(pipe, **pattern), seed=seed))
        for seed, (own, pattern) in enumerate(patterns.items())
    }


def peft_layers(stage):
    layers = (layer for model in stage.models().values() for layer in model.modules())
    return [layer for layer in layers if isinstance(layer, BaseTunerLayer)]


@contextmanager
def held(stage, request, monkeypatch, within=TOLERANCE):
    """Hold a request after its first step until the block ends, then compare it with stock."""
    step, free = engine.DiffusionEngine.step, threading.Event()

    def holding(self, jobs):
        if not jobs[0].state.runs[0].step or free.wait(0.002):
            step(self, jobs)

    monkeypatch.setattr(engine.DiffusionEngine, "step", holding)
    with stage.omni.stream(request.inputs, seed=request.seed, params=request.params) as events:
        try:
            assert next(events).step == 1
            yield
        finally:
            free.set()
        *_, result = events
    assert gap(stage.made(result), stage.stock(request)) <= within


def through_every_change(stage, files, monkeypatch, after_each, within):
    """Add and remove adapters, sleep, and update weights, checking the pictures after each."""

    def check(*choices):
        stats = stage.check(*map(stage.ask, choices), within=within)
        after_each()
        return [each.largest_batch for each in stats]

    stage.add("a", files["a"])
    with held(stage, stage.ask(A), monkeypatch, within):
        stage.add("words", files["words"])
        stage.add("b", files["b"])
    assert check(A | WORDS, B, None, B) == [4] * 4
    for level in (1, 2):
        stage.omni.sleep("p", level)
        if level == 2:
            stage.omni.remove_lora("p", "b")
        stage.omni.wake_up("p")
        assert check(A | WORDS, A | WORDS) == [2, 2]

    name = "transformer_blocks.0.attn.to_v.weight"
    negated = -MODELS["flux"].build().transformer.get_parameter(name).detach()
    old = stage.stock(stage.ask(A))
    stage.omni.update_weights("p", {name: negated}, component="transformer")
    stage.change_stock(lambda pipe: pipe.transformer.get_parameter(name).data.neg_())
    assert gap(old, stage.stock(stage.ask(A))) > VISIBLE
    check(A)
    for name in stage.listed():
        stage.omni.remove_lora("p", name)
    assert check(None, None) == [2, 2] and not peft_layers(stage)
