"""Observes a scheduler's steps: predicts the clean sample, adds SDE noise, and scores it."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from ....transport.errors import InvalidRequest
from ..calls import subclass


def is_plain_flow(scheduler: Any) -> bool:
    """Return whether a scheduler takes Euler steps from noise at sigma 1 to data at sigma 0."""
    euler = isinstance(scheduler, FlowMatchEulerDiscreteScheduler)
    return euler and not scheduler.config.invert_sigmas


def after_each_step(target: Any, change: Callable[[dict[str, Any], Any], Any]) -> None:
    """Replace the output of each of the `target` scheduler's steps by `change(arguments, output)`.

    A copy that the pipeline makes of the scheduler, such as one for sound, is left alone."""
    stock = type(target)
    signature = inspect.signature(stock.step)

    @functools.wraps(stock.step)
    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        output = stock.step(scheduler, *args, **kwargs)
        if scheduler is not target:
            return output
        return change(signature.bind(scheduler, *args, **kwargs).arguments, output)

    target.__class__ = subclass(stock, step=step)


def with_sample(output: Any, sample: Tensor) -> Any:
    """Return a scheduler's output with another sample for the next step."""
    if isinstance(output, tuple):
        return sample, *output[1:]
    output.prev_sample = sample
    return output


class Step:
    """One scheduler step, from the arguments and the output of a `step` that has just returned."""

    def __init__(self, scheduler: Any, given: dict[str, Any], output: Any) -> None:
        self._scheduler = scheduler
        self.timestep, self.before = given["timestep"], given["sample"]
        self.after, *others = output if isinstance(output, tuple) else output.to_tuple()
        # The model's output, and the scheduler's own prediction of the clean sample if it has one.
        self.prediction, self.clean = given["model_output"], next(iter(others), None)
        self.sigmas: Tensor | None = None  # In flow matching: those before and after the step.
        self.log_prob: Tensor | None = None
        if is_plain_flow(scheduler) and given.get("per_token_timesteps") is None:
            self.sigmas = scheduler.sigmas[scheduler.step_index - 1 : scheduler.step_index + 1]

    def predict_clean(self) -> Any:
        """Predict the finished sample, for a preview. This must be the scheduler's latest step."""
        scheduler, sample, clean = self._scheduler, self.before, self.after
        kind = scheduler.config.get("prediction_type")
        if isinstance(self.clean, Tensor) and self.clean.shape == sample.shape:
            clean = self.clean
        elif self.sigmas is not None:
            clean = sample - self.sigmas[0] * self.prediction
        elif self.prediction.shape != sample.shape:
            return self.after
        elif kind == "flow_prediction":
            clean = sample - scheduler.sigmas[scheduler.step_index - 1] * self.prediction
        elif kind in ("epsilon", "v_prediction") and hasattr(scheduler, "alphas_cumprod"):
            signal = float(scheduler.alphas_cumprod[int(self.timestep)]) ** 0.5
            noise = math.sqrt(1 - signal**2) * self.prediction
            clean = (sample - noise) / signal if kind == "epsilon" else signal * sample - noise
        return clean.to(self.after.dtype)

    def resample(self, level: float, generator: torch.Generator) -> None:
        """Take the step again, along an SDE with the same marginals as the flow.

        Its noise at sigma is `level * sqrt(sigma / (1 - sigma))`, as in Flow-GRPO."""
        if self.sigmas is None:
            raise InvalidRequest("sde_noise_level: this call gives each token its own timestep")
        sigma, following = self.sigmas
        sample, velocity = self.before.float(), self.prediction.float()
        # At sigma 1 that noise is infinite, so the schedule's second sigma stands in.
        variance = level**2 * sigma / (1 - torch.where(sigma < 1, sigma, self._scheduler.sigmas[1]))
        drift = velocity + variance / (2 * sigma) * (sample + (1 - sigma) * velocity)
        mean = sample + (following - sigma) * drift
        deviation = (variance * (sigma - following)).sqrt()
        noise = torch.randn(sample.shape, generator=generator).to(sample.device)
        self.after = (mean + deviation * noise).to(self.after.dtype)
        self._score(mean, deviation)

    def score_renoising(self) -> None:
        """Score the scheduler's own `stochastic_sampling`, which adds noise to the clean sample."""
        if self.sigmas is not None:
            sigma, following = self.sigmas
            clean = self.before.float() - sigma * self.prediction.float()
            self._score((1 - following) * clean, following)

    def _score(self, mean: Tensor, deviation: Tensor) -> None:
        """Set `log_prob` to each row's mean log-density, or to 0 for a step that adds no noise."""
        distance = ((self.after.float() - mean) / deviation).square().flatten(1).mean(1)
        density = -(distance + math.log(2 * math.pi)) / 2 - deviation.log()
        self.log_prob = torch.where(deviation > 0, density, 0)
