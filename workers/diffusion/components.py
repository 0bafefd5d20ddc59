"""Tells a pipeline's components apart, by their signatures and by conventional names."""

import inspect
from typing import Any

import torch
from diffusers import ModelMixin

from .layout import TIME_ARGUMENTS

_RATES = ("output_sampling_rate", "sampling_rate", "sample_rate")


def models_of(pipe: Any) -> dict[str, Any]:
    return {name: c for name, c in pipe.components.items() if isinstance(c, torch.nn.Module)}


def denoisers_of(models: dict[str, Any]) -> dict[str, Any]:
    """Return the models that take a timestep.

    If there is none, as in an upsampler, the largest model that is no encoder or decoder does the
    pipeline's main work, and its forwards are the steps."""
    timed = {name: model for name, model in models.items() if _takes_timestep(model)}
    others = [
        name
        for name, model in models.items()
        if isinstance(model, ModelMixin)
        and not (hasattr(model, "decode") or "encoder" in name or name == "vocoder")
    ]
    if timed or not others:
        return timed
    largest = max(others, key=lambda name: models[name].num_parameters())
    return {largest: models[largest]}


def sample_rate(models: dict[str, Any]) -> int | None:
    """Read the rate from the vocoder's config, or else the VAE's, or else any model's."""
    order = sorted(models, key=lambda name: (name != "vocoder", "vae" not in name))
    configs = [getattr(models[name], "config", None) for name in order]
    return next((int(rate) for c in configs for n in _RATES if (rate := getattr(c, n, None))), None)


def has_usual_step(scheduler: Any) -> bool:
    """Return whether a scheduler's `step` has the arguments that previews and trajectories read."""
    step = getattr(scheduler, "step", None)
    takes = inspect.signature(step).parameters if step else {}
    return {"model_output", "timestep", "sample"}.issubset(takes)


def _takes_timestep(model: Any) -> bool:
    return not inspect.signature(model.forward).parameters.keys().isdisjoint(TIME_ARGUMENTS)
